"""Open the files that people write and save, as bytes or as text."""

import contextlib
import functools
import gzip
import io
import json
import tomllib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxpo.errors import InputError, first_line, require

LONGEST_LINE = 2**24  # characters
LONGEST_SETTINGS = 2**20  # characters of a sweep or a rubric
_GZIP = b"\x1f\x8b"
_OTHER_KINDS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save its sheet as CSV, or unpack it",
    (b"\x89HDF",): "an HDF5 file, which only reguide reads",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed, but not with gzip. Unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the file with git lfs pull",
}


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed if it is gzip. `name` is what messages call it."""
    try:
        with path.open("rb") as stored:
            file: Any = stored if stored.seekable() else io.BytesIO(stored.read())  # a pipe
            file = gzip.GzipFile(fileobj=file) if start_of(file).startswith(_GZIP) else file
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20].decode("ascii", "replace")
        raise InputError(
            f"{name} is not {error.encoding.upper()} text, near {near!r}. "
            'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged or unfinished gzip file: {first_line(error)}.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or first_line(error)}.") from error


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start


def as_text(file: IO[bytes], name: str) -> IO[str]:
    """UTF-8, or what a byte-order mark says, with every line end as a new line."""
    start = start_of(file)
    for starts, kind in _OTHER_KINDS.items():
        require(not start.startswith(starts), f"{name} is {kind}.")
    return io.TextIOWrapper(file, json.detect_encoding(start))


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"{name}, line {number}: longer than the limit of {LONGEST_LINE:,} characters.")
        if "\0" in line:
            raise InputError(f"{name}, line {number}: a NUL character, so the file is damaged or is not text.")
        # Joined files bring their marks along, and DOS ended a file with Ctrl-Z.
        yield "" if line == "\x1a" else line.removeprefix("\ufeff")


def read_whole(text: IO[str], name: str, longest: int) -> str:
    content = text.read(longest + 1)
    require(len(content) <= longest, f"{name} is larger than the limit of {longest:,} characters.")
    return content


def read_text(path: Path, name: str) -> str:
    """A small text file, such as one of settings, however it was saved. Messages call it `name`."""
    with opened(path, name) as file:
        return read_whole(as_text(file, name), name, LONGEST_SETTINGS)


def parse_toml(text: str, name: str) -> dict[str, Any]:
    """The text as TOML, or an error that names the likely mistake."""
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        hint = ""
        if "Cannot overwrite" in str(error):
            hint = ' A key is given twice; beside loss = "...", write loss.beta in quotes, as "loss.beta".'
        elif "Cannot declare" in str(error):
            hint = " Each table, and so each arm, needs a name of its own."
        elif "\u201c" in text or "\u00a0" in text:
            hint = " A word processor may have put in curly quotes or non-breaking spaces."
        raise InputError(f"{name} is not valid TOML: {error}.{hint}") from error
