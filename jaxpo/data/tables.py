"""CSV and TSV as spreadsheets and people save them."""

import ast
import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from jaxpo.data import files, names
from jaxpo.errors import InputError, require

_DELIMITERS = "\t,;|"  # a file of one column is read as TSV, so that its commas are text
_LINES_TO_THE_HEADER = 50
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is stopped from retyping 007
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MARKDOWN_RULE = re.compile(r"\s*\|?( *:?-{3,}:? *\|)+[-: ]*\s*")
_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum):?(\t[-+$€£%\d.,' ]+)+", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    cells: list[str]
    dialect: dict[str, Any]

    @property
    def known(self) -> set[str]:
        return {names.normalized(cell) for cell in self.cells if len(cell) < 40} & names.KNOWN


def read(text: IO[str], source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their places. A cell is text unless it holds messages, or its whole column is numbers or lists."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_LINE))
    if (header := _header(text, source)) is None:
        return
    named = [name.strip() for name in header.cells]
    meant = (names.normalized(name) if names.normalized(name) in names.KNOWN else name for name in named if name)
    for name, count in collections.Counter(meant).items():
        require(count == 1, f"{source}, line {header.line}: {count} columns are named {name!r}.")
    columns = {name: index for index, name in enumerate(named) if name}
    typed = _json_columns(_rows(text, header, columns, source), columns)
    optional = {name for name in columns if name in typed or names.normalized(name) == "answer"}
    for line, row in _rows(text, header, columns, source):
        if any(row.values()):  # an index may number empty rows
            place = f"{source}, line {line}"
            for name, cell in row.items():
                if name in optional and not cell.strip():
                    row[name] = None
                elif "{" in cell and _MESSAGES.match(cell):
                    row[name] = _messages(cell, f"{place}: column {name!r}")
                elif name in typed:
                    row[name] = json.loads(cell)
            yield place, row


def _header(text: IO[str], source: str) -> _Header | None:
    """The first line that is not blank, or the first below a title. Its cells show how the file separates them."""
    lines, delimiters = list(itertools.islice(files.lines_of(text, source), _LINES_TO_THE_HEADER)), _DELIMITERS
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        lines[0], delimiters = "", declared[1]
    candidates = []
    for number, line in enumerate(lines, 1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in delimiters}
        delimiter, cells = max(splits.items(), key=lambda split: len(split[1]))
        is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        if _filled(cells):
            candidates.append(_Header(number, cells, {"delimiter": delimiter, "skipinitialspace": is_spaced}))
    if not candidates:
        return None
    first = candidates[0]
    below = lines[first.line] if first.line < len(lines) else ""
    require(not _MARKDOWN_RULE.fullmatch(below), f"{source} is a Markdown table. Save it as CSV.")
    if first.known:
        return first
    filled = [lines[candidate.line - 1] for candidate in candidates]
    for index, later in enumerate(candidates):
        titles = (next(csv.reader([line], **later.dialect)) for line in filled[:index])
        is_below_title = all(_filled(cells) == 1 for cells in titles)
        is_in_cell = "".join(filled[:index]).count('"') % 2 == 1
        if not later.known or is_in_cell:
            continue
        # Rows that lack a cell look like titles too, so more than a bare line must be set off by a blank one.
        is_bare = index == 1 and len(first.cells) == 1
        if is_below_title and _filled(later.cells) > 1 and (is_bare or later.line > candidates[index - 1].line + 1):
            return later
        if len(later.known) > 1 or "prompt" in later.known or is_below_title:
            raise InputError(
                f"{source}: line {later.line} looks like the header, but there are rows above it. Remove them, or if "
                f"line {first.line} is the header, call one of its columns prompt."
            )
    return first


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _rows(text: IO[str], header: _Header, columns: dict[str, int], source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    width, named = max(columns.values()) + 1, [name.strip().lower() for name in header.cells]
    unnamed = [index for index in range(1, width) if not named[index]]  # the first column may be an index
    records = _records(text, header, source)
    line, cells = next(records)
    for line, cells in records:
        if len(cells) < width:
            _check_last_row(cells, f"{source}, line {line}")
            raise InputError(
                f"{source}, line {line}: fewer cells than the header on line {header.line} has names. Give every row "
                "all its cells, and put quotes around text that holds a line break."
            )
        if len(cells) > width and _filled(cells[width:]):
            raise InputError(
                f"{source}, line {line}: more cells than the header on line {header.line} has names. Put quotes "
                f"around text that holds {header.dialect['delimiter']!r}, and remove any title above the header."
            )
        for index in unnamed:
            require(not cells[index].strip(), f"{source}, line {line}: cell {index + 1} is in a column with no name.")
        if cells[0].strip().lower() in named:  # joined files repeat the header
            if (again := [cell.strip().lower() for cell in cells[:width]]) == named[:width]:
                continue
            is_reordered = sorted(again) == sorted(named[:width])
            require(not is_reordered, f"{source}, line {line}: the header again, in another order.")
        row = {}
        for name, index in columns.items():
            cell = cells[index]
            row[name] = kept[1] if '"' in cell and (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell
        yield line, row
    if line > header.line:
        _check_last_row(cells, f"{source}, line {line}")


def _check_last_row(cells: list[str], place: str) -> None:
    filled = "\t".join(cell.strip() for cell in cells if cell.strip())
    for matches, kind in ((_TOTALS.fullmatch(filled), "a row of totals"), (filled == "```", "the end of a code block")):
        require(not matches, f"{place} looks like {kind}. Remove it, or if it is data, put another row last.")


def _records(text: IO[str], header: _Header, source: str) -> Iterator[tuple[int, list[str]]]:
    """From the header on, those that are not blank."""
    text.seek(0)
    lines = itertools.islice(files.lines_of(text, source), header.line - 1, None)
    reader, line = csv.reader(lines, strict=True, **header.dialect), header.line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        fix = 'A cell that starts with " must end with it, and a " inside it is written twice.'
        raise InputError(f"{source}, line {line}: not valid CSV: {error}. {fix}") from error


def _messages(cell: str, about: str) -> Any:
    """As JSON, or as Python prints them, which is what pandas writes."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    raise InputError(f"{about} starts as a list of messages, but is not valid JSON. Save the rows as JSONL or Parquet.")


def _json_columns(rows: Iterator[tuple[int, dict[str, str]]], columns: Iterable[str]) -> set[str]:
    """Those whose filled cells are all numbers, or all lists. It reads on only while some column may be one."""
    kinds: dict[str, type | None] = {name: None for name in columns if names.normalized(name) not in names.TEXT}
    while kinds and (found := next(rows, None)) is not None:
        for name, known in list(kinds.items()):
            if (cell := found[1][name]).strip():
                kinds[name] = kind = _kind(cell)
                if kind is str or known not in (None, kind):
                    del kinds[name]
    return {name for name, kind in kinds.items() if kind is not None}


def _kind(cell: str) -> type:
    try:
        if _NUMBER.fullmatch(cell):
            return float if str(json.loads(cell)) == cell else str
        return type(json.loads(cell)) if cell.lstrip().startswith("[") else str
    except (ValueError, RecursionError):
        return str
