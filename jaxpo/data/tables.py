"""CSV and TSV as spreadsheets and people save them."""

import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxpo.data import files, names
from jaxpo.errors import InputError, require

_DELIMITERS = ",\t;|"
_SAMPLED_LINES = 50  # in which the header must be
_TITLE_LINES = 4  # that may be as full as a row
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is stopped from retyping 007
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


class _Layout(NamedTuple):
    """`fit` says how well this delimiter explains the first lines."""

    fit: tuple[int, bool, float, int]
    dialect: dict[str, Any]
    header_line: int
    header: list[str]


def read(lines: Iterator[str], source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their places. A cell is text unless its whole column is something else, spelt exactly as JSON would."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_ROW))
    sample = list(itertools.islice(lines, _SAMPLED_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    sample[: bool(declared)] = ["\n"] * bool(declared)
    layouts = filter(None, (_layout(sample, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)))
    if (layout := max(layouts, key=lambda layout: layout.fit, default=None)) is None:
        return
    header = [name.strip() for name in layout.header]
    for name, count in collections.Counter(map(names.plain, filter(None, header))).items():
        require(count == 1, f"{source}, line {layout.header_line}: {count} columns are named {name!r}.")
    places, columns = [], {index: list[str]() for index, name in enumerate(header) if name}
    for line, cells in _records(itertools.chain(sample, lines), layout.dialect, source):
        if line <= layout.header_line or cells == layout.header:  # joined files repeat it
            continue
        if any(cell.strip() for cell in cells[max(columns) + 1 :]):
            raise InputError(
                f"{source}, line {line}: more cells than the header on line {layout.header_line} has names. "
                f"Put quotes around text that holds {layout.dialect['delimiter']!r}."
            )
        places.append(f"{source}, line {line}")
        for index, column in columns.items():
            cell = cells[index] if index < len(cells) else ""
            column.append(kept[1] if cell.startswith("=") and (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell)
    typed = {header[index]: _typed(names.plain(header[index]), cells) for index, cells in columns.items()}
    for place, *values in zip(places, *typed.values(), strict=True):
        if any(value not in (None, "") for value in values):  # an index may number empty rows
            yield place, dict(zip(typed, values, strict=True))


def _records(lines: Iterable[str], dialect: dict[str, Any], source: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, with the line that each starts on."""
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        fix = 'A cell that starts with " must end with it, and a " inside it is written twice.'
        raise InputError(f"{source}, line {line}: not valid CSV: {error}. {fix}") from error


def _layout(sample: Sequence[str], delimiter: str) -> _Layout | None:
    dialect: dict[str, Any] = {"delimiter": delimiter}
    records: list[tuple[int, list[str]]] = []
    try:
        records.extend(_records(sample, dialect, ""))
    except InputError as error:
        # Many programs write tabs with no quoting at all. The end of the sample may also fall inside a cell.
        if delimiter == "\t" and "unexpected end" not in str(error):
            dialect["quoting"] = csv.QUOTE_NONE
            records = list(_records(sample, dialect, ""))
    if not records:
        return None

    def filled(cells: Sequence[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    def known(cells: Sequence[str]) -> int:
        return sum(len(cell) < 40 and names.plain(cell) in names.KNOWN for cell in cells)

    # A title fills fewer cells than the table below it, and a header with the usual names leaves no doubt.
    usual = collections.Counter(filled(cells) for _, cells in records[::-1]).most_common(1)[0][0]
    candidates = [record for record in records if filled(record[1]) >= min(usual, 2)]
    first_full = next(at for at, (_, cells) in enumerate(candidates) if filled(cells) >= usual)
    named = max(candidates[: first_full + _TITLE_LINES], key=lambda record: known(record[1]))
    has_index = first_full and not candidates[first_full - 1][1][0].strip()
    line, header = named if known(named[1]) else candidates[first_full - bool(has_index)]
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if dialect["skipinitialspace"]:
        header = next(csv.reader(sample[line - 1 :], **dialect))
    body = [len(cells) == len(header) for at, cells in records if at >= line]
    return _Layout((known(header), len(header) > 1, sum(body) / len(body), len(header)), dialect, line, header)


def _typed(name: str, cells: list[str]) -> Sequence[Any]:
    filled = [cell for cell in cells if cell.strip()]
    is_numeric = name not in names.TEXT and all(_NUMBER.fullmatch(c) and str(json.loads(c)) == c for c in filled)
    opening = re.compile(r'\s*\[\s*\{\s*"(role|content)"' if name in names.TEXT else r"\s*\[")
    if filled and (is_numeric or all(map(opening.match, filled))):
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(cell) if cell.strip() else None for cell in cells]
    return [cell if cell.strip() else None for cell in cells] if name == "answer" else cells
