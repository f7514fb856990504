"""Three photographs that ResNet-18 is sure of. CREDITS.md names their authors."""

from pathlib import Path

PHOTO_FOLDER = Path(__file__).with_name("pictures")
PHOTOS: tuple[Path, ...] = tuple(PHOTO_FOLDER / f"{name}.jpg" for name in ("camera", "chelsea", "coffee"))
