"""The rows of one split. The first are kept as they are, and the rest compressed, so that millions fit in memory."""

import array
import copy
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from jaxpo.data.sources import Row, Task

PLAIN_ROWS = 8192
_BLOCK = 64  # rows that are compressed together
_ROLE = re.compile(r'"role": "(\w+)"')
_DIGIT = re.compile(r"\d", re.ASCII)
_to_json = json.JSONEncoder(check_circular=False).encode


class Store(Sequence[Task]):
    """Tasks whose ids count from 0. Those with an environment's state cannot be compressed, and need `all_plain`."""

    def __init__(self, tasks: Iterable[Task], *, all_plain: bool = False) -> None:
        tasks, self._digest = iter(tasks), hashlib.sha256()
        self._plain = list(itertools.islice(tasks, None if all_plain else PLAIN_ROWS))
        self._add_to_digest(self._plain)
        self._blocks: list[tuple[bytes, int]] = []
        self._sizes, self._shapes = array.array("I"), array.array("I")  # of each compressed row
        self._shortest: dict[Hashable, tuple[int, int, Task]] = {}  # of each shape: its number, a size and that row
        while block := list(itertools.islice(tasks, _BLOCK)):
            self._compress(block)
        self._kept: Any = range(len(self._plain) + len(self._sizes))
        self._open: tuple[int, list[bytes]] = -1, []
        self.fingerprint = self._digest.hexdigest()[:16]
        del self._digest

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

            opened = self._open = number, pyarrow.decompress(*self._blocks[number], "zstd", asbytes=True).split(b"\n")
        place, row = json.loads(opened[1][within].decode())
        return Task(row, place, int(id))

    def _compress(self, tasks: Sequence[Task]) -> None:
        import pyarrow

        lines = [_to_json((task.place, task.row)) for task in tasks]
        for task, line in zip(tasks, lines, strict=True):
            shape, size = _shape(task.row, line), len(line) - len(task.place)
            known = self._shortest.get(shape)
            if known is None or size < known[1]:
                known = self._shortest[shape] = known[0] if known else len(self._shortest), size, task
            self._sizes.append(size)
            self._shapes.append(known[0])
        text = "\n".join(lines).encode()
        self._blocks.append((pyarrow.compress(text, "zstd").to_pybytes(), len(text)))
        self._add_to_digest(tasks)

    def _add_to_digest(self, tasks: Sequence[Task]) -> None:
        self._digest.update(json.dumps([task.row for task in tasks], sort_keys=True)[1:-1].encode() + b", ")


def _shape(row: Row, as_json: str) -> Hashable:
    """What a chat template, a loss or a built-in reward may refuse in a row that is well formed."""
    has_number = _DIGIT.search(str(row.get("answer"))) is not None
    return has_number, *row, *map(type, row.values()), *_ROLE.findall(as_json), '"tool_calls"' in as_json
