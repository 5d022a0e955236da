"""The rows of one split. The first are kept as they are, and the rest compressed, so that millions fit in memory."""

import array
import copy
import hashlib
import itertools
import json
import marshal
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from jaxpo.data import mixes
from jaxpo.data.sources import Row, Task, as_tasks

UNCOMPRESSED_ROWS = 8192
_BLOCK = 128  # rows that are compressed together
_to_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Store(Sequence[Task]):
    """Tasks whose ids count from 0, and then rows with their places, which are compressed."""

    def __init__(self, tasks: Iterable[Task], rest: Iterable[tuple[str, Row]] = ()) -> None:
        self._uncompressed, rest = list(tasks), iter(rest)
        self._blocks: list[tuple[bytes, int]] = []
        self._sizes = array.array("I")  # of each compressed row, as JSON
        self._kinds: dict[Hashable, Task] = {}  # the first of those with each set of columns and types, in each source
        digest = hashlib.sha256(_to_json([task.row for task in self._uncompressed])[1:-1].encode() + b", ")
        while block := list(itertools.islice(rest, _BLOCK)):
            fields = _fields_as_json([row for _, row in block])
            digest.update(("{" + "}, {".join(fields) + "}, ").encode())
            self._measure(block, fields)
            self._compress(block)
        self.fingerprint = digest.hexdigest()[:16]
        self._kept: Any = range(len(self._uncompressed) + len(self._sizes))
        self.sources: dict[str, range] = {}  # of a mix: the ids of each source's rows
        self.weights: dict[str, float] = {}  # their shares of the rows that are drawn, unless they are pooled
        self._by_source: dict[str, Store] | None = None
        self._open: tuple[int, list[tuple[str, Row]]] = -1, []

    @staticmethod
    def compressed(rows: Iterator[tuple[str, Row]]) -> "Store":
        return Store(as_tasks(itertools.islice(rows, UNCOMPRESSED_ROWS)), rows)

    @property
    def sample(self) -> list[Task]:
        """The uncompressed rows, and one with each set of columns and types among the rest."""
        return [*self._uncompressed, *self._kinds.values()]

    @property
    def uncompressed(self) -> list[Task]:
        return self._uncompressed

    @property
    def ids(self) -> Sequence[int]:
        return self._kept

    def rest(self) -> Iterator[tuple[int, int, Row]]:
        """The id, the size in bytes and the row of all that were compressed."""
        rows = (row for number in range(len(self._blocks)) for _, row in self._opened(number))
        return zip(itertools.count(len(self._uncompressed)), self._sizes, rows)

    def rows(self) -> Iterator[Row]:
        """Every row that was read, in the order of their ids. It is several times as quick as their tasks."""
        return itertools.chain((task.row for task in self._uncompressed), (row for _, _, row in self.rest()))

    def without(self, ids: Sequence[int]) -> "Store":
        fewer = copy.copy(self)
        fewer._kept = np.setdiff1d(self._kept, ids, assume_unique=True) if ids else self._kept
        fewer._by_source = None
        return fewer

    def set_sources(self, counts: Mapping[str, int], weights: Mapping[str, float]) -> None:
        """Say that the rows are those of these sources, one after another."""
        ends = itertools.accumulate(counts.values())
        self.sources = {name: range(end - count, end) for (name, count), end in zip(counts.items(), ends, strict=True)}
        self.weights = dict(weights)
        if weights:
            self.fingerprint = hashlib.sha256(_to_json([self.fingerprint, weights]).encode()).hexdigest()[:16]

    def by_source(self) -> dict[str, "Store"]:
        """The rows that remain of each source of a mix."""
        if self._by_source is None:
            kept, found = np.asarray(self._kept), {}
            for name, ids in self.sources.items():
                own = found[name] = copy.copy(self)
                own._kept, own.sources, own.weights = kept[(ids.start <= kept) & (kept < ids.stop)], {}, {}
            self._by_source = found
        return self._by_source

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        kept = self._kept[index]
        return list(map(self._task, kept)) if isinstance(index, slice) else self._task(kept)

    def __iter__(self) -> Iterator[Task]:
        return map(self._task, self._kept)

    def _task(self, id: int) -> Task:
        if id < len(self._uncompressed):
            return self._uncompressed[id]
        number, within = divmod(int(id) - len(self._uncompressed), _BLOCK)
        if (opened := self._open)[0] != number:
            opened = self._open = number, self._opened(number)
        place, row = opened[1][within]
        return Task(row, place, int(id))

    def _opened(self, number: int) -> list[tuple[str, Row]]:
        import pyarrow

        return marshal.loads(pyarrow.decompress(*self._blocks[number], "zstd", asbytes=True))

    def _measure(self, block: Sequence[tuple[str, Row]], fields: Sequence[str]) -> None:
        for id, (place, row) in enumerate(block, len(self._uncompressed) + len(self._sizes)):
            if (kind := (*row, *map(type, row.values()), str(row.get(mixes.COLUMN)))) not in self._kinds:
                self._kinds[kind] = Task(row, place, id)
        self._sizes.extend(map(len, fields))

    def _compress(self, block: list[Any]) -> None:
        import pyarrow

        packed = marshal.dumps(block)  # several times as quick as JSON, and it is never written to a file
        self._blocks.append((pyarrow.compress(packed, "zstd").to_pybytes(), len(packed)))


def _fields_as_json(rows: Sequence[Row]) -> list[str]:
    """Each row's JSON without its braces. One call for them all takes half the time, unless a row holds the seam."""
    parts = _to_json(list(zip(rows)))[3:-3].split("}], [{")
    return parts if len(parts) == len(rows) else [_to_json(row)[1:-1] for row in rows]
