"""The files that the user's code reads. Only running it can tell, so Python's audit hook reports them."""

import collections
import contextlib
import functools
import hashlib
import os
import stat
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from jaxpo.identity import source

Reader = tuple[str, str]  # a function's file and qualified name
_MOST_FILES = 10_000
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/", "/run/secrets/")

_read: dict[Reader, dict[str, str]] = collections.defaultdict(dict)  # it outlives a run, as the code's caches do
_versions: dict[str, list[str]] = {}  # of each file, since the watch began
_scratch: set[str] = set()
_writers: set[str] = set()  # the source files of the code that wrote some
_watches: list[None] = []
_inside = threading.local()


def digest(path: Path) -> str:
    status = path.stat()
    return _digest(path.resolve(), status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@functools.lru_cache(maxsize=4096)
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextlib.contextmanager
def watched() -> Iterator[None]:
    _install()
    if not _watches:
        _versions.clear()
    _watches.append(None)
    try:
        yield
    finally:
        _watches.pop()


def read_by(readers: Collection[Reader]) -> dict[str, str]:
    """Each file's digest when it was read. A path below the working folder is relative, so that a project can move."""
    found = {path: own for reader in readers for path, own in dict(_read.get(reader, {})).items()}
    kept = (path for path in sorted(found) if path not in _scratch and Path(path).exists())
    return {path.removeprefix(f"{Path.cwd()}/"): found[path] for path in kept}


def is_written(name: str) -> bool:
    return str(Path(name).absolute()) in _scratch


def written_by(sources: Collection[str]) -> bool:
    return not _writers.isdisjoint(sources)


def changed(recorded: Mapping[str, str], directory: str = ".") -> list[str]:
    """Those that are now different or gone, here or else in the directory where they were read."""
    names = []
    for name, earlier in recorded.items():
        path = Path(name) if Path(name).is_file() else Path(directory, name)
        if not path.is_file() or digest(path) != earlier:
            names.append(name)
    return names


@functools.cache
def _install() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not _watches or getattr(_inside, "is_set", False):
        return
    name, flags = (arguments[0], arguments[2]) if event == "open" else (arguments[1], os.O_WRONLY)
    _inside.is_set = True
    try:
        if not isinstance(name, int) and (readers := callers(sys._getframe(1))):
            _note(str(Path(os.fsdecode(name)).absolute()), flags, readers)
    except (OSError, ValueError):
        pass  # the user's own call reports it
    finally:
        _inside.is_set = False


def callers(frame: FrameType | None) -> list[Reader]:
    """The user's functions between the call and jaxpo. An import's own reading belongs to none."""
    readers = []
    while frame is not None and not frame.f_code.co_filename.startswith((source.PACKAGE, "<frozen importlib")):
        if source.is_users(frame.f_code.co_filename):
            readers.append((frame.f_code.co_filename, frame.f_code.co_qualname))
        frame = frame.f_back
    return readers


def _note(path: str, flags: int, readers: list[Reader]) -> None:
    if flags & (os.O_WRONLY | os.O_RDWR):
        _scratch.add(path)
        _writers.update(file for file, _ in readers)
    is_data = source.is_users(path) and not path.startswith(_SYSTEM) and "/.cache/" not in path
    if path in _scratch or not is_data or len(_versions) > _MOST_FILES or not stat.S_ISREG(Path(path).stat().st_mode):
        return
    versions = _versions.setdefault(path, [])
    if (now := digest(Path(path))) not in versions:
        versions.append(now)
    if len(versions) > 2:  # another program's output, and no edit
        _scratch.add(path)
    for reader in readers:
        _read[reader][path] = versions[0]
