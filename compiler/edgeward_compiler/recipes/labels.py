"""The names of a model's classes: one on each line, a JSON list or table, or the model's own metadata."""

import ast
from collections.abc import Mapping
from pathlib import Path

import msgspec

from edgeward_compiler.recipes.text_files import MAX_TEXT_BYTES, read_text
from edgeward_protocol.errors import BadInput
from edgeward_protocol.wire import decode

_Names = list[str] | dict[int, str]


def read_labels(path: Path) -> tuple[str, ...]:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        labels = _in_order(decode(text.encode(), _Names, f"{path} (a list of labels, or labels by class number)"))
        if labels is None:
            raise BadInput(f"{path} must number its classes from 0, with no gap")
    else:
        labels = tuple(line.strip() for line in text.rstrip().split("\n"))
    if not any(labels):
        raise BadInput(f"{path} is empty: it needs one label on each line")
    for number, label in enumerate(labels, 1):
        if not label:
            raise BadInput(f"{path}: line {number} is blank, which would shift the later classes: remove it or name it")
        if "\0" in label:
            raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8")
    return labels


def labels_in(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Ultralytics writes `names` as a Python table. Metadata is free text, so anything else there is no error."""
    text = metadata.get("labels") or metadata.get("names") or ""
    try:
        return (
            _in_order(msgspec.convert(ast.literal_eval(text[:MAX_TEXT_BYTES]), _Names, str_keys=False, strict=False))
            or ()
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, msgspec.ValidationError):
        return ()


def _in_order(names: _Names) -> tuple[str, ...] | None:
    if isinstance(names, list):
        return tuple(names)
    return tuple(names[number] for number in sorted(names)) if set(names) == set(range(len(names))) else None
