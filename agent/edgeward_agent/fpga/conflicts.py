"""Which variants can use the programmable logic at the same time."""

from edgeward_bundles.manifest import VART_ML, Overlay, Variant
from edgeward_bundles.matching import provider_of
from edgeward_system.digests import digest_of


def uses_fabric(variant: Variant) -> bool:
    needs = variant.needs
    on_loaded_design = provider_of(variant) in ("dpu", "vaiml") or variant.runtime == VART_ML
    return bool(variant.overlay or on_loaded_design or needs.fingerprint or needs.overlay_kind)


def design_of(variant: Variant, overlay: Overlay) -> str:
    """Return a digest of the overlay's files, whatever they are called."""
    digests = {file.path: file.digest for file in variant.files}
    paths = (overlay.image, overlay.hwh, overlay.xclbin, overlay.dtbo)
    return digest_of(" ".join(digests.get(path or "", "-") for path in paths).encode())


def whole_design(variant: Variant) -> Overlay | None:
    """Return the variant's overlay, or the static design beneath it if it is partial."""
    overlay = variant.overlay
    return overlay.static if overlay and overlay.partial else overlay


def regions_overlap(one: str | None, other: str | None) -> bool:
    """Whether two partial regions may be the same. One that is not named could be any."""
    return not one or not other or one == other


def displaces(candidate: Variant, other: Variant) -> bool:
    """Whether programming `candidate` would pull the logic from under a worker that runs `other`."""
    new, old = candidate.overlay, other.overlay
    if new is None or not uses_fabric(other):
        return False
    if old is None:
        # It runs on whichever DPU is loaded, and nothing says where that lies.
        return True
    if new_whole := whole_design(candidate):
        old_whole = whole_design(other)
        if old_whole is None or design_of(candidate, new_whole) != design_of(other, old_whole):
            return True
    if not (new.partial and old.partial):
        return False
    return regions_overlap(new.region, old.region) and design_of(candidate, new) != design_of(other, old)
