"""Reads lists of devices and cameras from CSV files, as spreadsheets save them."""

import csv
import difflib
import io
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from edgeward.cameras import settings
from edgeward.cameras.settings import parse_certificate, resolve_location
from edgeward_compiler.recipes.files import read_text
from edgeward_protocol.api.lifecycle import MAX_LISTED, ListedDevice
from edgeward_protocol.api.sources import MAX_ADDED_AT_ONCE, SettingsChange, SourceAddition
from edgeward_protocol.errors import BadInput, TooLarge
from edgeward_protocol.hardware_ids import check_mac, check_serial
from edgeward_protocol.mqtt.sources import MAX_SHAPES
from edgeward_protocol.names import check_labels, check_word
from edgeward_protocol.quantities import parse_size
from edgeward_protocol.source_urls import protocol_of

ROWS_ABOVE_HEADER = 20

_Rows = Iterator[tuple[int, list[str]]]

_DEVICE_ALIASES = {
    **dict.fromkeys(("device", "device_name"), "name"),
    **dict.fromkeys(("serial_number", "serial_no", "serial_no.", "serialnumber", "sn", "s/n"), "serial"),
    **dict.fromkeys(("mac_address", "macaddress", "mac_addr"), "mac"),
}

log = logging.getLogger(__name__)

_SETTINGS: dict[str, Callable[[str], object]] = {
    "threshold": settings.parse_fraction,
    "labels": settings.parse_list,
    "track": settings.parse_switch,
    "motion": settings.parse_motion,
    "max_fps": settings.parse_rate,
    "detect_every": settings.parse_detect_every,
    "tiles": settings.parse_tiles,
    "sub_stream": str,
    "loop": settings.parse_switch,
    "crops": settings.parse_crops,
    "keep_below": settings.parse_fraction,
    "ignore_faults": settings.parse_faults,
    "blur": settings.parse_list,
    "evidence": settings.parse_evidence,
    "evidence_quota": parse_size,
    "events_only": settings.parse_switch,
}
_SHAPES: dict[str, tuple[str, Callable[[str, settings.Size | None], object]]] = {
    "zones": ("zones", settings.parse_zone),
    "lines": ("lines", settings.parse_line),
    "ignore_areas": ("masks", settings.parse_mask),
    "blank_areas": ("masks", partial(settings.parse_mask, blank=True)),
}
"""By column: the setting that it adds to, and its parser."""
_REQUIRED_CAMERA_COLUMNS = ("device", "workload", "url")
_CAMERA_COLUMNS = (
    *_REQUIRED_CAMERA_COLUMNS,
    "name",
    "user",
    "password",
    *_SHAPES,
    "pixels",
    "region",
    "certificate",
    *_SETTINGS,
)
_CAMERA_ALIASES = {"selector": "device", "devices": "device", "username": "user", "user_name": "user", "source": "name"}
_CAMERA_ALIASES |= {"ignore_area": "ignore_areas", "blank_area": "blank_areas", "blank": "blank_areas"}
_CAMERA_ALIASES |= dict.fromkeys(("substream", "sub_stream_url", "substream_url"), "sub_stream")


class CsvTable:
    """A CSV file as spreadsheets save it. Any cell may hold a secret, so errors quote none.

    A column's title is taken in lower case, with "_" for spaces and hyphens, and then looked up in `aliases`.
    """

    def __init__(self, path: Path, needed: Sequence[str], aliases: Mapping[str, str]) -> None:
        self.path, self._aliases = path, aliases
        self._text = read_text(path)
        self.titles, self._rows = self._find_header(self._text, needed)
        self.header = [self._column(title) for title in self.titles]

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """The file and line of each, and its cells by column. Empty rows and repeats of the header are left out."""
        for line, cells in self._rows:
            if not any(cell.strip() for cell in cells) or [self._column(cell) for cell in cells] == self.header:
                continue
            origin = f"{self.path}, line {line}"
            if any(cell.strip() for cell in cells[len(self.header) :]):
                raise BadInput(
                    f"{origin}: it has more cells than the header: put quotes around a cell that holds the separator"
                )
            yield origin, dict(zip(self.header, cells, strict=False))

    def verbatim(self, cell: str) -> str:
        """Return a cell with its outer spaces if the file has it in quotes, and else without."""
        return cell if cell != cell.strip() and '"{}"'.format(cell.replace('"', '""')) in self._text else cell.strip()

    def _column(self, title: str) -> str:
        word = re.sub(r"[\s_-]+", "_", title.strip().lower())
        return self._aliases.get(word, word)

    def _find_header(self, text: str, needed: Sequence[str]) -> tuple[list[str], _Rows]:
        """Find the header row, and the separator that makes it one."""
        missing = list(needed)
        for separator in ",;\t|":
            rows = self._split(text, separator)
            for _, cells in islice(rows, ROWS_ABOVE_HEADER + 1):
                header = [self._column(cell) for cell in cells]
                # A title above the table may be just a column's name.
                if sum(map(bool, header)) > 1:
                    missing = min(missing, [column for column in needed if column not in header], key=len)
                if not missing:
                    return cells, rows
        wanted = f"{', '.join(needed[:-1])} and {needed[-1]}" if needed[1:] else f"{needed[0]} and at least one more"
        raise BadInput(f"{self.path} has no column {', '.join(missing)}: it needs a header row with {wanted}")

    def _split(self, text: str, separator: str) -> _Rows:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                yield reader.line_num, cells
        except csv.Error as error:
            raise BadInput(f"{self.path}, line {reader.line_num}: {error}; is a quote left open?") from None


def read_device_list(path: Path) -> tuple[ListedDevice, ...]:
    """Read a CSV file of devices: a name, perhaps a serial number or MAC address, and a label in every other column."""
    sheet = CsvTable(path, ("name",), _DEVICE_ALIASES)
    keys = _label_keys(sheet)
    devices = []
    for origin, cells in sheet.rows():
        try:
            devices.append(
                _listed_device({column: cell.strip() for column, cell in cells.items() if cell.strip()}, keys, origin)
            )
        except BadInput as error:
            raise BadInput(f"{origin}: {error}") from None
    if not devices:
        raise BadInput(f"{path} has no device below its header")
    if len(devices) > MAX_LISTED:
        raise TooLarge(f"{path} has {len(devices)} devices: import up to {MAX_LISTED} at a time")
    return tuple(devices)


def _label_keys(sheet: CsvTable) -> dict[str, str]:
    """Map columns to label keys. A hyphen stays, so that a column sets the label that `edgeward label` would."""
    keys = {}
    for title, column in zip(sheet.titles, sheet.header, strict=True):
        if column and sheet.header.count(column) > 1:
            raise BadInput(f'{sheet.path} has two columns for "{column}": keep one')
        if column not in ("", "name", "serial", "mac"):
            if "serial" not in sheet.header and difflib.get_close_matches(
                column, ["serial", "serial_number"], cutoff=0.8
            ):
                raise BadInput(f'{sheet.path} has the column "{title.strip()}"; did you mean "serial"?')
            keys[column] = "_".join(title.lower().split())
            try:
                check_labels({keys[column]: ""})
            except BadInput as error:
                raise BadInput(f'{sheet.path}, column "{title.strip()[:80]}": {error}') from None
    return keys


def _listed_device(row: dict[str, str], keys: dict[str, str], origin: str) -> ListedDevice:
    if "name" not in row:
        raise BadInput('its "name" is empty')
    if "" in row:
        raise BadInput("it has a value in a column with no title: give that column one, or delete it")
    for column, cell in row.items():
        if "\n" in cell:
            raise BadInput(f'its "{column}" holds a line break: take it out, or close the quote before it')
        if column in ("serial", "mac") and re.fullmatch(r"\d([.,]\d+)?E\+\d+", cell, re.I):
            raise BadInput(f'the spreadsheet turned its "{column}" into the number {cell}: format that column as text')
    return ListedDevice(
        name=row["name"],
        serial=check_serial(row["serial"]) if "serial" in row else None,
        mac=check_mac(row["mac"]) if "mac" in row else None,
        labels={key: row[column] for column, key in keys.items() if column in row},
        origin=origin,
    )


def read_camera_list(path: Path) -> tuple[SourceAddition, ...]:
    """Read a CSV file of cameras. Any cell may hold part of a password, so errors quote few."""
    sheet = CsvTable(path, _REQUIRED_CAMERA_COLUMNS, _CAMERA_ALIASES)
    _check_header(path, sheet.header)
    additions = []
    for origin, cells in sheet.rows():
        try:
            additions.append(_addition(cells, sheet.verbatim(cells.get("password", "")), path.parent, origin))
        except BadInput as error:
            raise BadInput(f"{origin}: {error}") from None
    if not additions:
        raise BadInput(f"{path} has no camera below its header")
    if len(additions) > MAX_ADDED_AT_ONCE:
        raise TooLarge(f"{path} has {len(additions)} cameras: import up to {MAX_ADDED_AT_ONCE} at a time")
    return tuple(additions)


def _check_header(path: Path, header: list[str]) -> None:
    for title in filter(None, header):
        if title in _CAMERA_COLUMNS:
            if header.count(title) > 1:
                raise BadInput(f'{path} has two columns "{title}": keep one')
        elif title in ("mask", "masks"):
            raise BadInput(f'{path} has the column "{title}": call it "ignore_areas", or "blank_areas" to hide them')
        elif meant := difflib.get_close_matches(title, set(_CAMERA_COLUMNS) - set(header), n=1, cutoff=0.8):
            raise BadInput(f'{path} has the column "{title}"; did you mean "{meant[0]}"?')
        else:
            log.warning('%s: the column "%s" is not used', path, ascii(title[:40])[1:-1])


def _addition(cells: dict[str, str], password: str, folder: Path, origin: str) -> SourceAddition:
    row = {column: cell.strip() for column, cell in cells.items() if column in _CAMERA_COLUMNS and cell.strip()}
    for column in _REQUIRED_CAMERA_COLUMNS:
        if column not in row:
            raise BadInput(f'its "{column}" is empty')
    for column, cell in row.items():
        if column not in ("url", "password", "sub_stream") and "://" in cell:
            raise BadInput(f'a URL stands in the column "{column}": are its cells out of order?')
        if column not in ("url", "user", "password", "device", "sub_stream") and "@" in cell:
            raise BadInput(f'part of a URL stands in the column "{column}": put quotes around the URL')
    return SourceAddition(
        selector=row["device"],
        workload=check_word(row["workload"], "workload"),
        url=_with_credentials(
            resolve_location(row["url"], folder), row.get("user"), password if password.strip() else None
        ),
        name=check_word("-".join(row["name"].split()), "source name") if "name" in row else None,
        settings=_settings(row, folder),
        origin=origin,
    )


def _with_credentials(url: str, user: str | None, password: str | None) -> str:
    if user is None and password is None:
        return url
    scheme, _, rest = url.partition("://")
    if user is None or protocol_of(url) is None or "@" in rest:
        raise BadInput('"user" and "password" go together, with the URL of a camera that holds neither')
    return f"{scheme}://{quote(user, safe='')}:{quote(password or '', safe='')}@{rest}"


def _settings(row: dict[str, str], folder: Path) -> SettingsChange:
    given: dict[str, Any] = {}
    parsers = _SETTINGS | {"certificate": partial(parse_certificate, base=folder)}
    for column in parsers.keys() & row.keys():
        try:
            given[column] = parsers[column](row[column])
        except BadInput as error:
            raise BadInput(f"{column}: {error}") from None
    pixels = settings.parse_pixels(row["pixels"]) if "pixels" in row else None
    for column, (key, parse) in _SHAPES.items():
        texts = filter(str.strip, re.split("[;\n]", row.get(column, "")))
        given[key] = (*given.get(key, ()), *(parse(text, pixels) for text in texts))
        if len(given[key]) > MAX_SHAPES:
            raise BadInput(f"it has {len(given[key])} {key}: the limit is {MAX_SHAPES} {key} for a source")
    given["region"] = settings.parse_region(row["region"], pixels) if "region" in row else None
    given["evidence_quota_bytes"] = given.pop("evidence_quota", None)
    return SettingsChange(**given)
