"""A run in a Cloud Storage bucket. Orbax writes its checkpoints there, and its other files have a local copy.

A bucket cannot append to a log, so the rest of jaxpo works on the copy, whose path says which address it stands for.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from jaxpo.devices import platform
from jaxpo.errors import InputError, first_line, require

_uploaded: dict[Path, tuple[int, int]] = {}  # each file's time and size when it was last copied


def is_address(name: str) -> bool:
    """Also with one slash, as `pathlib` leaves it, so that it is refused and not taken for a local folder."""
    return re.match(r"\w+://|gs:/", name) is not None


def copy_of(address: str) -> Path:
    match = re.fullmatch(r"gs://([\w.-]+/.*[^/])/*", address)
    is_valid = match is not None and not {"", ".", ".."} & set(match[1].split("/"))
    require(is_valid, f"{address} is not gs://BUCKET/FOLDER, as text. Mount any other storage as a folder.")
    return _copies() / address.removeprefix("gs://")


def remote(run: Path) -> epath.Path | None:
    """The address of which this folder is the copy."""
    return epath.Path(f"gs://{run.relative_to(_copies())}") if run.is_relative_to(_copies()) else None


def shown(run: Path) -> str:
    return str(remote(run) or run)


def entries(run: Path) -> set[str]:
    with _reached(run, "read") as there:
        _storage().invalidate_cache()  # another process may have written since
        # A folder that was made in Google's console lists itself.
        return {entry.name for entry in there.iterdir() if entry != there} if there.exists() else set()


def download(run: Path, names: Sequence[str]) -> None:
    """Make these files and flat folders of the copy what they are in the bucket."""
    with _reached(run, "read") as there:
        wanted = _files(there, names)
        for stale in _files(run, names) - wanted:
            (run / stale).unlink()
        for name in sorted(wanted):
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            partial = run / ".download"
            _storage().get_file(str(there / name), str(partial))
            _uploaded[run / name] = _stamp(partial.replace(run / name))


def upload(run: Path, names: Sequence[str]) -> None:
    """The other way, in this order. It does nothing for a run that is in no bucket."""
    if remote(run) is None:
        return
    with _reached(run, "written") as there:
        for entry in names:
            present = _files(run, [entry])
            for name in sorted(present):
                if _uploaded.get(run / name) != (stamp := _stamp(run / name)):
                    _storage().put_file(str(run / name), str(there / name))  # whole or not at all
                    _uploaded[run / name] = stamp
            if (run / entry).is_dir():
                for stale in _files(there, [entry]) - present:
                    (there / stale).unlink()


def read_text(run: Path, name: str) -> str | None:
    """A small file as it is in the bucket now."""
    with _reached(run, "read") as there:
        try:
            return _storage().cat_file(str(there / name)).decode()
        except FileNotFoundError:
            return None


def write_text(run: Path, name: str, text: str | None) -> None:
    """None removes the file."""
    with _reached(run, "written") as there:
        if text is None:
            _storage().rm_file(str(there / name))
        else:
            _storage().pipe_file(str(there / name), text.encode())


def _storage() -> Any:
    return fsspec.filesystem("gcs", finalize_on_close=True)  # with these settings it is the one that Orbax uses


def _copies() -> Path:
    return (platform.cache_folder() / "buckets").resolve()


def _files(run: Path | epath.Path, names: Sequence[str]) -> set[str]:
    found = {name for name in names if (run / name).exists()}
    folders = {name for name in found if (run / name).is_dir()}
    return found - folders | {f"{name}/{file.name}" for name in folders for file in (run / name).iterdir()}


def _stamp(file: Path) -> tuple[int, int]:
    return file.stat().st_mtime_ns, file.stat().st_size


@contextlib.contextmanager
def _reached(run: Path, verb: str) -> Iterator[epath.Path]:
    there = remote(run)
    assert there is not None
    try:
        yield there
    except Exception as error:  # the storage, HTTP and credential libraries each have their own
        raise InputError(f"{there} could not be {verb}: {first_line(error)[:300] or type(error).__name__}") from error
