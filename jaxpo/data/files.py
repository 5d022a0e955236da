"""The one reader of the files that people write and save: their compression, their encoding, and their limits."""

import codecs
import contextlib
import functools
import gzip
import io
import json
import logging
import tomllib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxpo.errors import InputError, first_line, require

LARGEST_FILE = 2**31  # bytes, after decompression
LONGEST_ROW = 2**24  # characters
LARGEST_SETTINGS = 2**20  # bytes of a sweep or a rubric
_GZIP, _CHUNK = b"\x1f\x8b", 2**20
_OTHER_KINDS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save its sheet as CSV, or unpack it",
    (b"\x89HDF",): "an HDF5 file, which only reguide reads",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed, but not with gzip. Unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the file with git lfs pull",
}

logger = logging.getLogger("jaxpo")


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed if it is gzip. `name` is what messages call it."""
    try:
        with path.open("rb") as stored:
            file: Any = stored if stored.seekable() else io.BytesIO(stored.read(LARGEST_FILE + 1))  # a pipe
            file = gzip.GzipFile(fileobj=file) if start_of(file).startswith(_GZIP) else file
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged or unfinished gzip file: {first_line(error)}.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or first_line(error)}.") from error


def start_of(file: IO[bytes]) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start


def as_text(file: IO[bytes], name: str, largest: int = LARGEST_FILE) -> IO[str]:
    """UTF-8, UTF-16 or UTF-32, or else Windows-1252, with every line end as a new line."""
    start = start_of(file)
    for starts, kind in _OTHER_KINDS.items():
        require(not start.startswith(starts), f"{name} is {kind}.")
    encoding: str = json.detect_encoding(start)
    if (line := _first_bad_line(file, encoding, name, largest)) is not None:
        # Text that has some UTF-8 in it is a mixture or is damaged, and no one encoding reads it rightly.
        is_windows = encoding == "utf-8" and not _has_utf8(file) and not _first_bad_line(file, "cp1252", name, largest)
        require(is_windows, f"{name}, line {line}: not UTF-8 text. Save it as UTF-8.")
        logger.warning("%s is not UTF-8 at line %d, so it is read as Western European Windows text.", name, line)
        encoding = "cp1252"
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise InputError(f"{name}, line {number}: longer than the limit of {LONGEST_ROW:,} characters.")
        # Joined files bring their marks along, and DOS ended a file with Ctrl-Z.
        yield "" if line == "\x1a" else line.removeprefix("\ufeff")


def read_text(path: Path, name: str, largest: int = LARGEST_SETTINGS) -> str:
    with opened(path, name) as file:
        return as_text(file, name, largest).read()


def parse_toml(text: str, name: str) -> dict[str, Any]:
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


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_CHUNK), b"")


def _first_bad_line(file: IO[bytes], encoding: str, name: str, largest: int) -> int | None:
    """A chunk at a time, so that a file past the limit is refused in little memory."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(file):
            require(file.tell() <= largest, f"{name} is larger than the limit of {largest:,} bytes.")
            text = decoder.decode(chunk)
            before, nul, _ = text.partition("\0")
            line += before.count("\n")
            require(not nul, f"{name}, line {line}: a NUL character, so the file is damaged or is not text.")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _has_utf8(file: IO[bytes]) -> bool:
    return any(not chunk.decode("utf-8", "ignore").isascii() for chunk in _chunks(file))
