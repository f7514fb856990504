"""A release as a device lays it out, for the benchmarks that drive a worker with no agent."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from edgeward_bundles.folder import BundleFolder
from edgeward_compiler.builder import build
from edgeward_protocol.serving.worker import Load
from edgeward_protocol.wire import encode
from edgeward_system.telemetry_opt_out import silence_runtimes

silence_runtimes()


def lay_out(source: Path, folder: Path, variant: str = "portable", **options: Any) -> Load:
    """Build a bundle, and return the request that loads one of its variants."""
    home = Path(tempfile.mkdtemp(dir=folder))
    bundle, release = build(source, home / "scratch", **options), BundleFolder(home / "release")
    for file in bundle.manifest.files:
        release.file(file.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.sources[file.digest], release.file(file.path))
    release.manifest_path.write_bytes(encode(bundle.manifest))
    return Load(release=str(release.path), variant=variant, cache=str(home / "cache"))
