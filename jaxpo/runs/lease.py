"""One writer for a run in a bucket, where a lock on the local copy cannot stop another machine.

The writer keeps rewriting a file there. If that stands still, its writer has died.
"""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxpo.errors import InputError, require
from jaxpo.runs import bucket

FILE = ".lease"
_BEAT, _DEAD_AFTER = 5.0, 30.0  # seconds

_held: dict[Path, str] = {}


@contextlib.contextmanager
def held(run: Path) -> Iterator[None]:
    if bucket.remote(run) is None:
        yield
        return
    seen, deadline = bucket.read_text(run, FILE), time.monotonic() + _DEAD_AFTER
    while seen is not None and time.monotonic() < deadline:
        time.sleep(1)
        require(bucket.read_text(run, FILE) == seen, _taken(run, seen))
    _held[run], ended = f"{socket.gethostname()} {uuid.uuid4().hex}", threading.Event()

    def renew() -> None:
        while not ended.wait(_BEAT):
            with contextlib.suppress(InputError):  # the next upload reports it
                check(run)
                bucket.write_text(run, FILE, f"{_held[run]} {time.time()}")

    bucket.write_text(run, FILE, _held[run])
    renewer = threading.Thread(target=renew, name="jaxpo-lease", daemon=True)
    renewer.start()
    try:
        time.sleep(1)  # of two that start together, the later write wins
        check(run)
        yield
    finally:
        ended.set()
        renewer.join()
        release(run)


def check(run: Path) -> None:
    """Before anything is written, in case this process stood still for so long that another took over."""
    if run in _held:
        holder = bucket.read_text(run, FILE) or ""
        require(holder.startswith(_held[run]), _taken(run, holder))


def release(run: Path) -> None:
    with contextlib.suppress(InputError):
        if run in _held:
            check(run)
            bucket.write_text(run, FILE, None)
    _held.pop(run, None)


def _taken(run: Path, holder: str) -> str:
    machine = f", on {holder.partition(' ')[0]}" if holder else ""
    return f"Another process is training in {bucket.shown(run)}{machine}."
