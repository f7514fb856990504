"""What results mean over time in one camera's view: tracks, zones and line counts. Values in, values out."""

from edgeward_inference.scenes.scene import Observation, Scene, SceneState

__all__ = ["Observation", "Scene", "SceneState"]
