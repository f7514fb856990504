"""The parts of a camera's frames that its model sees: the region of interest, and its tiles."""

from edgeward_protocol.mqtt.sources import Rectangle, SourceSettings

WHOLE: Rectangle = (0, 0, 1, 1)
TILE_OVERLAP = 0.2
"""Of a tile's width and height."""
ZONE_MARGINS: Rectangle = (-0.15, -0.4, 0.15, 0.15)
"""Around zones and lines. An object is placed by its feet, so most of it stands above them."""


def region_of(settings: SourceSettings) -> Rectangle:
    """Return the region of interest, in shares of the frame."""
    if settings.region != "zones":
        return settings.region or WHOLE
    points = [point for zone in settings.zones for point in zone.points]
    points += [point for line in settings.lines for point in (line.start, line.end)]
    if not points:
        return WHOLE
    across, down = zip(*points, strict=True)
    bounds = min(across), min(down), max(across), max(down)
    left, top, right, bottom = (min(1, max(0, edge + by)) for edge, by in zip(bounds, ZONE_MARGINS, strict=True))
    return left, top, right, bottom


def views_of(settings: SourceSettings) -> list[Rectangle]:
    """Return the region of interest, followed by its tiles, row by row."""
    left, top, right, bottom = region = region_of(settings)
    if settings.tiles in (None, (1, 1)):
        return [region]
    assert settings.tiles
    columns, rows = _spans(left, right, settings.tiles[0]), _spans(top, bottom, settings.tiles[1])
    return [region, *((x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns)]


def in_pixels(view: Rectangle, size: tuple[int, int]) -> tuple[float, float, float, float] | None:
    """Return a view as `Look.region` takes it, which is None for the whole frame."""
    return None if view == WHOLE else (view[0] * size[0], view[1] * size[1], view[2] * size[0], view[3] * size[1])


def _spans(start: float, end: float, count: int) -> list[tuple[float, float]]:
    length = (end - start) / (count - (count - 1) * TILE_OVERLAP)
    starts = (start + number * length * (1 - TILE_OVERLAP) for number in range(count))
    return [(round(each, 6), round(each + length, 6)) for each in starts]
