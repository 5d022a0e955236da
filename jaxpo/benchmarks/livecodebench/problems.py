"""The benchmark's files. Their tests take gigabytes, so a row holds only where its own are."""

import base64
import datetime
import functools
import hashlib
import io
import json
import pickle
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from jaxpo import InputError
from jaxpo.benchmarks.files import downloaded
from jaxpo.data import Row
from jaxpo.errors import require

_FILES = ("test.jsonl", *(f"test{number}.jsonl" for number in range(2, 7)))  # each release adds one
_KEPT = ("question_id", "question_content", "starter_code", "platform", "difficulty", "contest_date")
_DIFFICULTIES = ("easy", "medium", "hard")
_MOST_BYTES = 2**30  # of one problem's tests


class Test(NamedTuple):
    input: str
    output: str
    is_public: bool


class Tests(NamedTuple):
    function: str | None  # the one to call, unless the program reads its standard input
    cases: list[Test]  # the public ones first


def rows(
    split: Literal["test"], *, release: str = "v6", start: str = "", end: str = "", difficulty: str = ""
) -> Iterator[Row]:
    """Those of a release whose contests lie from `start` to `end`, which both mean the beginning of that day."""
    releases = [f"v{number}" for number in range(1, len(_FILES) + 1)]
    require(release in releases, f"livecodebench: release must be one of {', '.join(releases)}, not {release!r}.")
    is_known = difficulty in ("", *_DIFFICULTIES)
    require(is_known, f"livecodebench: difficulty must be one of {', '.join(_DIFFICULTIES)}, not {difficulty!r}.")
    first, last = _day("start", start or "0001-01-01"), _day("end", end or "9999-01-01")
    for path in [path_of(file) for file in _FILES[: releases.index(release) + 1]]:
        status = path.stat()
        for date, row in _index(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns):
            if first <= date <= last and difficulty in ("", row["difficulty"]):
                yield dict(row)


def path_of(file: str) -> Path:
    how = f"Download {file} from the Hugging Face data set livecodebench/code_generation_lite."
    require(file in _FILES, f"LiveCodeBench has no file {file!r}.")
    return downloaded(f"livecodebench/{file}", how)


def _day(setting: str, text: str) -> datetime.datetime:
    try:
        return datetime.datetime.strptime(text, "%Y-%m-%d")
    except ValueError:
        raise InputError(f"livecodebench: {setting} must be a date such as 2024-08-01, not {text!r}.") from None


@functools.lru_cache(maxsize=len(_FILES))
def _index(path: Path, *_version: int) -> list[tuple[datetime.datetime, Row]]:
    """Each problem's date and row. The digest lets a resume notice other tests."""
    found, offset = list[tuple[datetime.datetime, Row]](), 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                try:
                    problem = json.loads(line)
                    row = {name: problem[name] for name in _KEPT}
                    date = datetime.datetime.fromisoformat(row["contest_date"])
                    require(problem["public_test_cases"] and problem["private_test_cases"], "it has no tests")
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(f"{path}, line {number} is not a LiveCodeBench problem: {error!r:.120}.") from None
                found.append((date, row | {"file": path.name, "offset": offset, "digest": _digest(line)}))
            offset += len(line)
    return found


def _digest(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]


def read_tests(file: str, offset: int, digest: str) -> Tests:
    with (path := path_of(file)).open("rb") as lines:
        lines.seek(offset)
        line = lines.readline()
    require(_digest(line) == digest, f"{path} has changed since its rows were read.")
    problem = json.loads(line)
    del line
    try:
        public, private = json.loads(problem["public_test_cases"]), _decoded(problem.pop("private_test_cases"))
        cases = [Test(case["input"], case["output"], own is public) for own in (public, private) for case in own]
        function = json.loads(problem["metadata"]).get("func_name")
    except (ValueError, KeyError, TypeError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise InputError(f"{path}: the tests of {problem['question_id']} cannot be read: {error!s:.120}.") from None
    require(cases, f"{path}: {problem['question_id']} has no tests.")
    return Tests(function, cases)


class _TextOnly(pickle.Unpickler):
    """A pickle can run code only through the classes and functions that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"they name {module}.{name}, where only text belongs")


def _decoded(blob: str) -> Any:
    """JSON, which is mostly pickled as a string, compressed, and written in base 64."""
    if blob.lstrip().startswith("["):
        return json.loads(blob)
    stream = zlib.decompressobj()
    pickled = stream.decompress(base64.b64decode(blob), _MOST_BYTES)
    require(stream.eof, "they are cut short, or take over 1 GiB")
    text = _TextOnly(io.BytesIO(pickled)).load()
    del pickled
    return json.loads(text)
