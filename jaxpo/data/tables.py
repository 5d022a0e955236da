"""CSV and TSV as spreadsheets and people save them."""

import collections
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from jaxpo.data import files, names
from jaxpo.errors import InputError, require

_DELIMITERS = ",\t;|"
_SAMPLED_LINES = 50  # in which the header must be
_TITLE_LINES = 4  # that may be as full as a row
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is stopped from retyping 007
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_LIST, _MESSAGES = re.compile(r"\s*\["), re.compile(r'\s*\[\s*\{\s*"(role|content)"')


class _Layout(NamedTuple):
    """`fit` says how well this delimiter explains the first lines."""

    fit: tuple[int, bool, float, int]
    dialect: dict[str, Any]
    header_line: int
    header: list[str]


def read(text: IO[str], source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their places. A cell is text unless its whole column is something else, spelt exactly as JSON would."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_ROW))
    sample = list(itertools.islice(files.lines_of(text, source), _SAMPLED_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    sample[: bool(declared)] = ["\n"] * bool(declared)
    layouts = filter(None, (_layout(sample, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)))
    if (layout := max(layouts, key=lambda layout: layout.fit, default=None)) is None:
        return
    header = [name.strip() for name in layout.header]
    for name, count in collections.Counter(map(names.plain, filter(None, header))).items():
        require(count == 1, f"{source}, line {layout.header_line}: {count} columns are named {name!r}.")
    columns = {name: index for index, name in enumerate(header) if name}

    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        text.seek(0)
        rest = itertools.islice(files.lines_of(text, source), len(sample), None)
        return _rows(itertools.chain(sample, rest), layout, columns, source)

    typed = _json_columns((row for _, row in rows()), columns)
    optional = [name for name in columns if name in typed or names.plain(name) == "answer"]
    for line, row in rows():
        if any(row.values()):  # an index may number empty rows
            for name in optional:
                row[name] = None if not row[name].strip() else json.loads(row[name]) if name in typed else row[name]
            yield f"{source}, line {line}", row


def _rows(
    lines: Iterable[str], layout: _Layout, columns: dict[str, int], source: str
) -> Iterator[tuple[int, dict[str, str]]]:
    width = max(columns.values()) + 1
    for line, cells in _records(lines, layout.dialect, source):
        if line <= layout.header_line or cells == layout.header:  # joined files repeat it
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(
                f"{source}, line {line}: more cells than the header on line {layout.header_line} has names. "
                f"Put quotes around text that holds {layout.dialect['delimiter']!r}."
            )
        cells += [""] * (width - len(cells))
        cells = [kept[1] if cell[:1] == "=" and (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell for cell in cells]
        yield line, {name: cells[index] for name, index in columns.items()}


def _records(lines: Iterable[str], dialect: dict[str, Any], source: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, with the line that each starts on."""
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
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


def _json_columns(rows: Iterator[dict[str, str]], columns: Iterable[str]) -> set[str]:
    """Those whose filled cells are all numbers, or all lists. It reads on only while some column may be one."""
    kinds: dict[str, type | None] = dict.fromkeys(columns)
    while kinds and (row := next(rows, None)) is not None:
        for name, known in list(kinds.items()):
            if row[name].strip():
                kinds[name] = kind = _kind(row[name], names.plain(name) in names.TEXT)
                if kind is str or known not in (None, kind):
                    del kinds[name]
    return {name for name, kind in kinds.items() if kind is not None}


def _kind(cell: str, is_text_column: bool) -> type:
    try:
        if not is_text_column and _NUMBER.fullmatch(cell):
            return float if str(json.loads(cell)) == cell else str
        return type(json.loads(cell)) if (_MESSAGES if is_text_column else _LIST).match(cell) else str
    except (ValueError, RecursionError):
        return str
