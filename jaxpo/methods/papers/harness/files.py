"""A patch file: rules for every task, then rules for each task type under a `[type]` heading."""

import re
from collections.abc import Mapping
from pathlib import Path

from jaxpo import data
from jaxpo.errors import require

from .language import Patch, PatchError, parse

FORMAT_VERSION = 1
NAME = "patch.txt"
_VERSION = re.compile(r"# jaxpo patch, format ([0-9]{1,6})\s")
_HEADING = re.compile(r"^[ \t]*+\[(.*?)\][ \t\r]*+(?:#.*)?$", re.MULTILINE)


def render(patches: Mapping[str, str]) -> str:
    sections = (f"\n[{kind}]\n{text.strip()}\n" for kind, text in sorted(patches.items()))
    return f"# jaxpo patch, format {FORMAT_VERSION}\n{''.join(sections)}"


def read(file: Path) -> dict[str | None, Patch]:
    """By task type. The rules under None are for every task."""
    require(file.is_file(), f"There is no patch file {file}.")
    try:
        return _sections(data.read_text(file, str(file)))
    except PatchError as error:
        raise PatchError(f"{file}, {error}") from None


def _sections(text: str) -> dict[str | None, Patch]:
    if (version := _VERSION.match(text)) and int(version[1]) > FORMAT_VERSION:
        raise PatchError(f"line 1, column 1: this is format {version[1]}. Upgrade jaxpo to read it.")
    for_all, *headed = _HEADING.split(text)
    patches: dict[str | None, Patch] = {None: parse(for_all)}
    line = 1 + for_all.count("\n")
    for kind, rules in zip(map(str.strip, headed[::2]), headed[1::2], strict=True):
        if kind in patches:
            raise PatchError(f"line {line}, column 1: the heading [{kind[:40]}] is given twice.")
        patches[kind] = parse(rules, line, patches[None])
        line += rules.count("\n")
    return patches
