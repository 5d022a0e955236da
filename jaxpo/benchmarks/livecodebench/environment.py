"""Write a program, hear how it did on the public tests, and try again."""

import builtins
import functools
import os
import re
import threading

from jaxpo import Environment, Feedback
from jaxpo.benchmarks.livecodebench.judge import ENDED, OUT_OF_TIME, Limits, Outcome, judge
from jaxpo.benchmarks.livecodebench.problems import Test, Tests, read_tests
from jaxpo.data import Row, reply
from jaxpo.envs import require_sandbox
from jaxpo.errors import require, require_at_least

State = tuple[str, int, str, float]  # where the tests are, as `read_tests` takes it, and the share passed so far

_MOST_THREADS, _PROBLEMS_IN_MEMORY, _SHOWN = 16, 4, 300


def livecodebench(*, turns: int = 3, seconds: float = 6.0, megabytes: int = 4096, sandbox: bool = True) -> Environment:
    """Each turn earns the change in the share of private tests passed. It is told only of a public test that failed.

    Args:
        turns: 1 is the benchmark's own setting.
        seconds: The time limit of each test.
        sandbox: Without it, the model's programs run with your rights.
    """
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    require_at_least(64, **{"env.megabytes": megabytes})
    require_sandbox(megabytes, sandbox)
    # A group's episodes come one after another, so few problems are needed at once.
    recent, reading = functools.lru_cache(_PROBLEMS_IN_MEMORY)(read_tests), threading.Lock()

    def step(state: State, action: str) -> tuple[State, Feedback]:
        file, offset, digest, before = state
        program, passed, error = last_block(reply(action)), 0.0, ""
        if not program.strip():
            text = "There is no program in your answer. Put it in one block, between ```python and ```."
        else:
            with reading:
                tests = recent(file, offset, digest)
            error, outcomes = judge(program, tests, Limits(seconds, megabytes, sandbox))
            if error:
                text = f"The program failed to load: {_without_addresses(error)}\nFix it."
            else:
                passed, text = _share(tests, outcomes), _told(tests, outcomes)
        is_valid = bool(program.strip()) and not error
        return (file, offset, digest, passed), Feedback(text, passed - before, passed == 1, is_valid)

    # Together the programs may take half of the machine's memory.
    fitting = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 // (megabytes * 2**20)
    threads = max(min(os.cpu_count() or 1, fitting, _MOST_THREADS), 1)
    # Every program ends by its own limits, so a step needs next to none.
    return Environment(_reset, step, turns, threads=threads, seconds=3600.0)


def _reset(row: Row) -> tuple[State, str]:
    is_ours = {"question_content", "starter_code", "file", "offset", "digest"} <= row.keys()
    require(is_ours, "the environment livecodebench plays the rows of benchmark:livecodebench.")
    request = "Solve this in Python. Read the input from standard input, and print the answer."
    if row["starter_code"]:
        request = f"Solve this in Python, by completing this code:\n```python\n{row['starter_code'].rstrip()}\n```"
    prompt = f"{row['question_content'].strip()}\n\n{request}\nEnd your answer with the whole program in one block."
    return (row["file"], row["offset"], row["digest"], 0.0), prompt


def last_block(text: str) -> str:
    """What lies between the last two lines that hold a fence, which is what the benchmark runs."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if "```" in line]
    return "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) > 1 else ""


def _share(tests: Tests, outcomes: list[Outcome]) -> float:
    """The problem shows its public tests, so passing one earns nothing. Failing one counts against the program."""
    private = [outcome for test, outcome in zip(tests.cases, outcomes, strict=True) if not test.is_public]
    earned = sum(outcome.passed for outcome in private or outcomes)
    return earned / (earned + sum(not outcome.passed for outcome in outcomes))


def _told(tests: Tests, outcomes: list[Outcome]) -> str:
    for test, outcome in zip(tests.cases, outcomes, strict=True):
        if not outcome.passed:
            return f"{_of_public(test, outcome) if test.is_public else _of_private(outcome)}\nFix the program."
    return "All tests pass."


def _of_public(test: Test, outcome: Outcome) -> str:
    result = f"Instead: {outcome.error}" if outcome.error else f"Your program gave:\n{outcome.output.strip()}"
    about = f"This test failed.\nInput:\n{test.input.strip():.{_SHOWN}}\nExpected:\n{test.output.strip():.{_SHOWN}}"
    return f"{about}\n{_without_addresses(result)}"


def _of_private(outcome: Outcome) -> str:
    """Only the kind of error, since a message, or a class of the program's own, may hold the test's input."""
    kind = outcome.error.partition(":")[0]
    is_harmless = kind in (OUT_OF_TIME, ENDED) or (kind.endswith("Error") and hasattr(builtins, kind))
    return f"A hidden test failed ({kind})." if is_harmless else "A hidden test failed."


def _without_addresses(text: str) -> str:
    """They differ from run to run, and a resume must see the same text."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)
