"""Run a program on a problem's tests, and compare its outputs by the benchmark's rules."""

import contextlib
import decimal
import json
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxpo.benchmarks.livecodebench.problems import Tests
from jaxpo.envs import sandboxed_python

_RUNNER = Path(__file__).with_name("runner.py").read_text()
_MOST_OUTPUT, _SECONDS_TO_START, _SHOWN = 2**26, 60.0, 300
OUT_OF_TIME, ENDED = "it ran out of time", "it crashed"


class Limits(NamedTuple):
    seconds: float  # for loading the program, and for each test
    megabytes: int
    sandbox: bool


class Outcome(NamedTuple):
    """Of one test. A wrong answer has no error."""

    passed: bool
    error: str = ""
    output: str = ""  # its start


def judge(program: str, tests: Tests, limits: Limits) -> tuple[str, list[Outcome]]:
    """Why the program did not load, or else an outcome for each test. Running out of time fails the later ones too."""
    longest = max([_MOST_OUTPUT, *(2 * (len(test.input) + len(test.output)) for test in tests.cases)])
    is_right = same_text if tests.function is None else same_value
    outcomes: list[Outcome] = []
    with sandboxed_python(_RUNNER, limits.sandbox) as process:
        job = json.dumps([program, tests.function, limits.megabytes * 2**20, longest])
        if error := _exchange(process, job, _SECONDS_TO_START, longest)[0]:
            raise RuntimeError(f"The sandbox did not start: {error}")  # which is not the program's fault
        if error := _exchange(process, None, limits.seconds, longest)[0]:
            return error, []
        for test in tests.cases:
            error, output = _exchange(process, test.input, limits.seconds, longest)
            outcomes.append(Outcome(not error and is_right(output, test.output), error, output[:_SHOWN]))
            if error in (OUT_OF_TIME, ENDED):
                break
    return "", outcomes + outcomes[-1:] * (len(tests.cases) - len(outcomes))


def _exchange(process: subprocess.Popen[bytes], request: str | None, seconds: float, longest: int) -> tuple[str, str]:
    """The error or the output with which the runner replies."""
    assert process.stdin is not None and process.stdout is not None
    reply, length = b"", 0
    with _killed_after(seconds, process) as is_late, contextlib.suppress(BrokenPipeError):
        if request is not None:
            message = request.encode(errors="replace")
            process.stdin.write(len(message).to_bytes(8))
            process.stdin.write(message)
            process.stdin.flush()
        if (length := int.from_bytes(process.stdout.read(8))) <= longest:
            reply = process.stdout.read(length)
    if is_late.is_set():
        return OUT_OF_TIME, ""
    if not reply or len(reply) < length:
        return ENDED, ""
    text = reply[1:].decode(errors="replace")
    return ("", text) if reply.startswith(b"=") else (text[:_SHOWN].removesuffix(": ") or ENDED, "")


@contextlib.contextmanager
def _killed_after(seconds: float, process: subprocess.Popen[bytes]) -> Iterator[threading.Event]:
    def kill() -> None:
        is_late.set()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    is_late, timer = threading.Event(), threading.Timer(seconds, kill)
    timer.daemon = True
    timer.start()
    try:
        yield is_late
    finally:
        timer.cancel()
        timer.join()


def same_text(output: str, expected: str) -> bool:
    """Line by line, without the spaces around each. Lines of numbers are compared by value, with no tolerance."""
    given, wanted = output.strip().split("\n"), expected.strip().split("\n")
    return len(given) == len(wanted) and all(map(_same_line, given, wanted))


def _same_line(given: str, wanted: str) -> bool:
    if given.strip() == wanted.strip():
        return True
    left, right = given.split(), wanted.split()
    try:
        return len(left) == len(right) and all(
            decimal.Decimal(one) == decimal.Decimal(other) for one, other in zip(left, right, strict=True)
        )
    except decimal.InvalidOperation:
        return False


def same_value(output: str, expected: str) -> bool:
    try:
        return bool(json.loads(output) == json.loads(expected))
    except (ValueError, RecursionError):
        return False
