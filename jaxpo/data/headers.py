"""Where a table's header is, and how its cells are separated and quoted, as its first lines show."""

import collections
import csv
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxpo.data import names

SAMPLED_LINES = 50  # in which the header must be
_DELIMITERS = ",\t;|"
_TITLE_LINES = 10  # that may be as full as a row
_NAME = re.compile(r"\s*([^\W\d][\w #%()/.:-]{0,39})?\s*")

Record = tuple[int, list[str]]  # the line that it starts on, and its cells


class Layout(NamedTuple):
    """`fit` says how well this delimiter explains the first lines."""

    fit: tuple[float, ...]
    dialect: dict[str, Any]
    header_line: int
    header: list[str]


def find_layout(sample: Sequence[str]) -> Layout | None:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    lines = ["\n", *sample[1:]] if declared else sample
    layouts = filter(None, (_layout(lines, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)))
    return max(layouts, key=lambda layout: layout.fit, default=None)


def _layout(sample: Sequence[str], delimiter: str) -> Layout | None:
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t" and _is_unquoted(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    if not (records := _records(sample, dialect)):
        return None
    line, header = _header(records)
    dialect["skipinitialspace"] = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if dialect["skipinitialspace"]:
        header = next(csv.reader(sample[line - 1 :], **dialect))
    body = [len(cells) == len(header) for at, cells in records if at >= line]
    is_whole = all(body[:-1]) and (body[-1] or len(sample) == SAMPLED_LINES)  # the sample may end inside a row
    is_plain = is_whole and line == records[0][0] and len(header) > 1
    # A file of one column is read as TSV, so that its commas are text.
    fit = is_plain, _known(header), len(header) > 1, sum(body) / len(body), len(header), delimiter == "\t"
    return Layout(fit, dialect, line, header)


def _records(sample: Sequence[str], dialect: dict[str, Any]) -> list[Record]:
    reader, line, records = csv.reader(sample, **dialect), 1, []
    for cells in reader:
        records += [(line, cells)] * bool(_filled(cells))
        line = reader.line_num + 1
    return records


def _is_unquoted(sample: Sequence[str]) -> bool:
    """Many programs write tabs with no quoting at all. Then each line is a whole row, and quotes make no sense."""
    tabs = [line.count("\t") for line in sample if line.strip()]
    usual = collections.Counter(tabs[::-1]).most_common(1)[0][0] if tabs else 0
    if not tabs or set(tabs[tabs.index(usual) :]) != {usual}:
        return False
    try:
        rows = list(csv.reader(sample, delimiter="\t", strict=True))
    except csv.Error as error:
        return bool(usual) or "unexpected end" not in str(error)
    return bool(usual) and len(rows) < len(sample)


def _header(records: Sequence[Record]) -> Record:
    """A title fills fewer cells than the table below it, and a row of names that has the usual ones leaves no doubt."""
    usual = collections.Counter(_filled(cells) for _, cells in records[::-1]).most_common(1)[0][0]
    candidates = [record for record in records if _filled(record[1]) >= min(usual, 2)]
    first_full = next(at for at, (_, cells) in enumerate(candidates) if _filled(cells) >= usual)
    later = candidates[first_full + 1 : first_full + _TITLE_LINES]
    of_names = candidates[: first_full + 1] + [record for record in later if all(map(_NAME.fullmatch, record[1]))]
    named = max(of_names, key=lambda record: _known(record[1]))
    has_index = first_full and not candidates[first_full - 1][1][0].strip()
    return named if _known(named[1]) else candidates[first_full - bool(has_index)]


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _known(cells: Sequence[str]) -> int:
    return sum(len(cell) < 40 and names.plain(cell) in names.HEADINGS for cell in cells)
