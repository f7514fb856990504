"""What runs in a worker: runtimes, tasks and the proof."""

from edgeward_system.privacy import silence_runtimes

silence_runtimes()
