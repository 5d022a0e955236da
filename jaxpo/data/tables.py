"""CSV and TSV as spreadsheets and people save them."""

import ast
import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from jaxpo.data import files, names
from jaxpo.data.headers import SAMPLED_LINES, Layout, Record, find_layout
from jaxpo.errors import InputError, require

_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how a spreadsheet is stopped from retyping 007
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MARKDOWN_RULE = re.compile(r"\s*\|?( *:?-{3,}:? *\|)+[-: ]*\s*")
_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum):?(\t[-+$€£%\d.,' ]+)+", re.IGNORECASE)


def read(text: IO[str], source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their places. A cell is text unless it holds messages, or its whole column is numbers or lists."""
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_ROW))
    sample = list(itertools.islice(files.lines_of(text, source), SAMPLED_LINES))
    if (layout := find_layout(sample)) is None:
        return
    is_markdown = any(map(_MARKDOWN_RULE.fullmatch, sample[layout.header_line :][:1]))
    require(not is_markdown, f"{source} is a Markdown table. Save it as CSV.")
    header = [name.strip() for name in layout.header]
    meant = (names.plain(name) if names.plain(name) in names.KNOWN else name for name in header if name)
    for name, count in collections.Counter(meant).items():
        require(count == 1, f"{source}, line {layout.header_line}: {count} columns are named {name!r}.")
    columns = {name: index for index, name in enumerate(header) if name}
    typed = _json_columns(_rows(text, layout, columns, source), columns)
    optional = {name for name in columns if name in typed or names.plain(name) == "answer"}
    for line, row in _rows(text, layout, columns, source):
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


def _rows(text: IO[str], layout: Layout, columns: dict[str, int], source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    width, header = len(layout.header), [name.strip().lower() for name in layout.header]
    records = _records(text, layout, source)
    line, cells = next(records)
    for line, cells in records:
        if len(cells) > width and "".join(cells[width:]).strip():
            raise InputError(
                f"{source}, line {line}: more cells than the header on line {layout.header_line} has names. "
                f"Put quotes around text that holds {layout.dialect['delimiter']!r}."
            )
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        if cells[0].strip().lower() in header:  # joined files repeat it
            if (again := [cell.strip().lower() for cell in cells[:width]]) == header:
                continue
            require(sorted(again) != sorted(header), f"{source}, line {line}: the header again, in another order.")
        row = {}
        for name, index in columns.items():
            cell = cells[index]
            row[name] = kept[1] if '"' in cell and (kept := _KEPT_AS_TEXT.fullmatch(cell)) else cell
        yield line, row
    if line > layout.header_line:
        _check_last_row(cells, f"{source}, line {line}")


def _check_last_row(cells: list[str], place: str) -> None:
    filled = "\t".join(cell.strip() for cell in cells if cell.strip())
    for matches, kind in ((_TOTALS.fullmatch(filled), "a row of totals"), (filled == "```", "the end of a code block")):
        require(not matches, f"{place} looks like {kind}. Remove it, or if it is data, put another row last.")


def _records(text: IO[str], layout: Layout, source: str) -> Iterator[Record]:
    """From the header on, those that are not blank."""
    text.seek(0)
    lines = itertools.islice(files.lines_of(text, source), layout.header_line - 1, None)
    reader, line = csv.reader(lines, strict=True, **layout.dialect), layout.header_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = layout.header_line + reader.line_num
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
    kinds: dict[str, type | None] = {name: None for name in columns if names.plain(name) not in names.TEXT}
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
