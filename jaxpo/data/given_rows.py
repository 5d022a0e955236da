"""Data that is given from Python: rows in memory, and a dict of sources. Each becomes a source that text can name."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from jaxpo.data import mixes
from jaxpo.data.formats import as_json
from jaxpo.errors import require


def as_source(value: Any, option: str) -> Any:
    """Text, a path and anything that is no kind of data are left as they are."""
    if isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping):
        return _mix(value, option)
    require(type(value).__name__ != "IterableDataset", f"{option} is a stream. Give list(dataset.take(N)).")
    rows = [as_json(dict(row) if isinstance(row, Mapping) else row) for row in _records(value)]
    digest = hashlib.sha256(json.dumps(rows, sort_keys=True, default=repr).encode()).hexdigest()[:8]
    label = f"<{len(rows)} rows {digest}>"
    return mixes.WithRows(label, {label: rows})


def _records(table: Any) -> Iterable[Any]:
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")  # imported, if it is one of theirs
    if pandas is not None and isinstance(table, pandas.DataFrame):
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if datasets is not None and isinstance(table, datasets.Dataset) and table.format["type"] != "custom":
        return table.with_format(None, columns=table.format["columns"])
    return table


def _mix(sources: Mapping[str, Any], option: str) -> str:
    require(
        type(sources).__name__ != "DatasetDict", f"{option} holds several splits. Give one, as in dataset['train']."
    )
    parts, tables = [], dict[str, list[Any]]()
    for name, given in sources.items():
        is_weighted = isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], int | float)
        weight, source = given if is_weighted else (None, given)
        is_column = isinstance(source, list | tuple) and not all(isinstance(row, Mapping) for row in source)
        require(not is_column, f"{option} is a dict, so it maps names to sources. Give rows as a list of dicts.")
        source = as_source(source, option)
        require(
            isinstance(source, str | os.PathLike), f"{option}: {name} must be a source or rows, not {source!r:.60}."
        )
        require(mixes.is_name(name), f"{option}: {name!r} cannot name a source. Use letters, digits, _, . and -.")
        parts.append(mixes.Part(name, source if isinstance(source, str) else os.fspath(source), weight))
        tables |= getattr(source, "tables", {})
    require(parts, f"{option} names no data.")
    return mixes.WithRows(mixes.as_text(parts), tables)
