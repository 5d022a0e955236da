"""Indexes of large downloaded files, which are built once and kept in the cache folder."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from jaxpo.benchmarks import files
from jaxpo.devices.platform import cache_folder
from jaxpo.errors import full_disk_explained

logger = logging.getLogger("jaxpo")


def built(name: str, about: str, build: Callable[[Path], object]) -> Path:
    """The folder that `build` has filled. It is there whole or not at all, however many processes ask or are killed."""
    folder = cache_folder() / "indexes" / name
    if folder.exists():
        return folder
    if about:
        logger.warning("Indexing %s in %s, or waiting for a run that does. This is done once.", about, folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"), full_disk_explained(folder):
        if folder.exists():
            return folder
        partial = Path(f"{folder}.partial")
        shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
        partial.mkdir()
        try:
            build(partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def version(*paths: Path) -> str:
    """`files.version`, remembered until a file changes, since a corpus takes a minute to read."""
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    name = f"digests/{hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]}"
    folder = built(name, "", lambda folder: (folder / files.version(*paths)).touch())
    return next(folder.iterdir()).name
