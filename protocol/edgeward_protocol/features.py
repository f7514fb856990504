"""Names for what a workload may require of an agent. An agent that lacks one reports `incompatible`."""

MANIFEST_V1 = "manifest.v1"
CLASSIFY = "task.classify"
DETECT = "task.detect"
SEGMENT = "task.segment"
POSE = "task.pose"
OBB = "task.obb"
TEXT = "task.text"
TENSOR = "task.tensor"
CUSTOM = "task.custom"
SEVERAL_INPUTS = "task.cameras-and-state"
DETR = "decoder.detr"
SSD = "decoder.ssd"
ULTRALYTICS_HEADS = "decoder.ultralytics"
CROP_OFFSET = "task.crop-offset"
ADDED_DECODERS = "decoder.entry-points"
REGISTERS = "overlay.registers"
PARTIAL = "overlay.partial"
SHADOW = "rollout.shadow"
NAMED_VARIANTS = "rollout.variants"
SOURCES = "sources.v1"
RETIRE = "retire.v1"
CAMERA_CERTIFICATES = "sources.certificates"
SCENE_EVENTS = "sources.events"
MASKS = "sources.masks"
HTTP_AND_RTMP = "sources.http-rtmp"
GROUND_TRUTH = "sources.ground-truth"
SHORTCUTS = "sources.shortcuts"
"""The settings `detect_every`, `region`, `tiles` and `sub_stream`."""
TUNING = "sources.tuning"
LOGS = "logs.v1"
RESTART = "restart.v1"
SUPPORT = "support.v1"
REPLAY = "replay.v1"
REPLAY_INPUTS = "replay.v2"
SELF_UPDATE = "agent.update.v1"
METERING = "metering.v1"
ENCLOSED_MANIFESTS = "manifest.enclosed"
DPU_POSTPROCESS = "vart.postprocess"
DPU_OPERATORS = "vart.operators.v2"

FEATURES = frozenset(
    {
        RETIRE,
        REGISTERS,
        PARTIAL,
        SHADOW,
        NAMED_VARIANTS,
        SOURCES,
        CAMERA_CERTIFICATES,
        SCENE_EVENTS,
        MASKS,
        HTTP_AND_RTMP,
        GROUND_TRUTH,
        SHORTCUTS,
        TUNING,
        LOGS,
        RESTART,
        SUPPORT,
        REPLAY,
        REPLAY_INPUTS,
        SELF_UPDATE,
        METERING,
        ENCLOSED_MANIFESTS,
        MANIFEST_V1,
        CLASSIFY,
        DETECT,
        SEGMENT,
        POSE,
        OBB,
        TEXT,
        TENSOR,
        CUSTOM,
        SEVERAL_INPUTS,
        DETR,
        SSD,
        ULTRALYTICS_HEADS,
        CROP_OFFSET,
        ADDED_DECODERS,
        DPU_POSTPROCESS,
        DPU_OPERATORS,
    }
)
"""What this release's agent and workers can do."""
