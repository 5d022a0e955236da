"""The rows of one split. The first are kept as they are, and the rest compressed, so that millions fit in memory."""

import array
import copy
import hashlib
import itertools
import json
import marshal
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from jaxpo.data.sources import Row, Task, as_tasks

PLAIN_ROWS = 8192
_BLOCK = 128  # rows that are compressed together
_ROLE = re.compile(r'"role": "(\w+)"')
_DIGIT = re.compile(r"\d", re.ASCII)
_to_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Store(Sequence[Task]):
    """Tasks whose ids count from 0, and then rows with their places, which are compressed."""

    def __init__(self, tasks: Iterable[Task], rest: Iterable[tuple[str, Row]] = ()) -> None:
        self._plain, rest = list(tasks), iter(rest)
        self._blocks: list[tuple[bytes, int]] = []
        self._sizes, self._shapes = array.array("I"), array.array("I")  # of each compressed row
        self._shortest: dict[Hashable, tuple[int, int, Task]] = {}  # of each shape: its number, a size and that row
        digest = hashlib.sha256(_to_json([task.row for task in self._plain])[1:-1].encode() + b", ")
        while block := list(itertools.islice(rest, _BLOCK)):
            fields = _fields_as_json([row for _, row in block])
            digest.update(("{" + "}, {".join(fields) + "}, ").encode())
            self._measure(block, fields)
            self._compress(block)
        self.fingerprint = digest.hexdigest()[:16]
        self._kept: Any = range(len(self._plain) + len(self._sizes))
        self._open: tuple[int, list[tuple[str, Row]]] = -1, []

    @staticmethod
    def compressed(rows: Iterator[tuple[str, Row]]) -> "Store":
        return Store(as_tasks(itertools.islice(rows, PLAIN_ROWS)), rows)

    @property
    def sample(self) -> list[Task]:
        """The plain rows, and a row of every shape among the rest. They stand for all in checks that are slow."""
        return self._plain + sorted((task for *_, task in self._shortest.values()), key=lambda task: task.id)

    def perhaps_longer(self, limit: int, length: Callable[[Task], int]) -> Iterator[Task]:
        """The plain rows, and any other whose size leaves a doubt that its `length` in tokens is within the limit.

        A token takes at least a byte, and a template adds no more to a row than all of a shorter one of its shape.
        """
        yield from self._plain
        added = np.array([length(task) for *_, task in self._shortest.values()], np.int64)
        in_doubt = np.array(self._sizes) + added[np.array(self._shapes)] > limit
        yield from map(self._task, (np.flatnonzero(in_doubt) + len(self._plain)).tolist())

    def without(self, ids: Sequence[int]) -> "Store":
        fewer = copy.copy(self)
        fewer._kept = np.setdiff1d(np.arange(len(self)), ids, assume_unique=True) if ids else self._kept
        return fewer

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
        if id < len(self._plain):
            return self._plain[id]
        number, within = divmod(int(id) - len(self._plain), _BLOCK)
        if (opened := self._open)[0] != number:
            import pyarrow

            opened = self._open = number, marshal.loads(pyarrow.decompress(*self._blocks[number], "zstd", asbytes=True))
        place, row = opened[1][within]
        return Task(row, place, int(id))

    def _measure(self, block: Sequence[tuple[str, Row]], fields: Sequence[str]) -> None:
        for (place, row), text in zip(block, fields, strict=True):
            shape, size = _shape(row, text), len(text)
            known = self._shortest.get(shape)
            if known is None or size < known[1]:
                task = Task(row, place, len(self._plain) + len(self._sizes))
                known = self._shortest[shape] = known[0] if known else len(self._shortest), size, task
            self._sizes.append(size)
            self._shapes.append(known[0])

    def _compress(self, block: list[Any]) -> None:
        import pyarrow

        packed = marshal.dumps(block)  # several times as quick as JSON, and it is never written to a file
        self._blocks.append((pyarrow.compress(packed, "zstd").to_pybytes(), len(packed)))


def _fields_as_json(rows: Sequence[Row]) -> list[str]:
    """Each row's JSON without its braces. One call for them all takes half the time, unless a row holds the seam."""
    parts = _to_json(list(zip(rows)))[3:-3].split("}], [{")
    return parts if len(parts) == len(rows) else [_to_json(row)[1:-1] for row in rows]


def _shape(row: Row, as_json: str) -> Hashable:
    """What a chat template, a loss or a built-in reward may refuse in a row that is well formed."""
    has_number = _DIGIT.search(str(row.get("answer"))) is not None
    of_messages = (*_ROLE.findall(as_json), '"tool_calls"' in as_json) if "{" in as_json else ()
    return has_number, *row, *map(type, row.values()), of_messages
