"""FPGA parts. Each file spells them its own way; what must agree is the die."""

import re

# A grade prefix (commercial, automotive, defence, space), the die, and then a package that may follow with no dash.
_PART = re.compile(
    r"(?:xqr|xc|xa|xq)?"
    r"(7z\d{3}(?:s(?!bg))?|7(?:vx|vh|[aksv])\d+t?|zu\d+(?:cg|eg|ev|dr|tcg|teg)|k2\d|v[a-z]\d{4}|[aksv]u\d+p?)"
    r"(?:[il]?[a-z]{2,4}\d{2,4})?[il]?(?:[-_].*)?"
)


def die_of(part: str) -> str:
    """In lower case with its `xc`: `7z020clg400` gives `xc7z020`, and `xck26-sfvc784-2LV-c` gives `xck26`."""
    spelt = part.strip().lower()
    if known := _PART.fullmatch(spelt):
        return f"xc{known[1]}"
    return "xc" + re.split("[-_]", spelt.removeprefix("xc"))[0]
