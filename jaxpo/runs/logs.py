"""A run's JSONL files and TensorBoard. On resume they go back to the checkpoint, so no line repeats."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpo.runs.folder import EVENTS, METRICS, SAMPLES, TENSORBOARD
from jaxpo.runs.wandb import Mirror

_SECONDS_BETWEEN_FLUSHES = 10  # of TensorBoard's file, each of which waits for the disk

logger = logging.getLogger("jaxpo")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a log, which may still be being written."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _import_tensorboard() -> Any:
    """Without PyTorch, which tensorboardX imports only for its annotations, and which takes seconds."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        import tensorboardX
    finally:
        if is_hidden:
            del sys.modules["torch"]
    return tensorboardX


class Logs:
    def __init__(self, run: Path, sizes: Mapping[str, int], mirror: Mirror | None = None) -> None:
        self._mirror, self._shown_at = mirror, time.monotonic()
        self._files = {name: (run / name).open("ab") for name in (METRICS, SAMPLES, EVENTS)}
        for name, file in self._files.items():
            if file.tell() < sizes.get(name, 0):
                logger.warning("%s is shorter than when the checkpoint was saved; its lost lines stay lost.", name)
                file.truncate((run / name).read_bytes().rfind(b"\n") + 1)
                file.seek(0, os.SEEK_END)
            file.truncate(min(sizes.get(name, 0), file.tell()))
            file.seek(0, os.SEEK_END)
        # Event files cannot be cut short, so they are written again from the metrics that stand.
        for events in (run / TENSORBOARD).glob("events.out.tfevents.*"):
            events.unlink()
        (run / TENSORBOARD).mkdir(exist_ok=True)
        # Not SummaryWriter, whose thread dies on a full disk and leaves the run waiting for it.
        self._board = _import_tensorboard().event_file_writer.EventsWriter(
            str((run / TENSORBOARD / "events").resolve())
        )
        for line in read_lines(run / METRICS):
            self._plot(line)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
        # JSON has no NaN.
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        self._write(METRICS, [line])
        if self._mirror is not None:
            self._mirror(line)
        self._plot(line)

    def samples(self, step: int, split: str, lines: Iterable[Mapping[str, Any]]) -> None:
        self._write(SAMPLES, ({"step": step, "split": split, **line} for line in lines))

    def events(self, step: int, events: Iterable[Mapping[str, Any]]) -> None:
        self._write(EVENTS, ({"step": step, **event} for event in events))

    def sync(self) -> None:
        """Put the logs on disk."""
        for file in self._files.values():
            os.fsync(file.fileno())
        self._board.flush()

    def sizes(self) -> dict[str, int]:
        return {name: file.tell() for name, file in self._files.items()}

    def close(self) -> None:
        with contextlib.ExitStack() as files:  # each, even if another cannot write what it holds
            for file in (self._board, *self._files.values()):
                files.callback(file.close)

    def _write(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        self._files[name].write("".join(json.dumps(line) + "\n" for line in lines).encode())
        self._files[name].flush()

    def _plot(self, line: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        for name, value in line.items():
            if name != "step" and value is not None:
                self._board.write_event(Event(wall_time=time.time(), step=line["step"], summary=scalar(name, value)))
        if time.monotonic() > self._shown_at + _SECONDS_BETWEEN_FLUSHES:
            self._board.flush()
            self._shown_at = time.monotonic()


class NoLogs:
    """The logs of every host but the first."""

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def samples(self, step: int, split: str, lines: Iterable[Mapping[str, Any]]) -> None:
        pass

    def events(self, step: int, events: Iterable[Mapping[str, Any]]) -> None:
        pass

    def sync(self) -> None:
        pass

    def sizes(self) -> dict[str, int]:
        return {}
