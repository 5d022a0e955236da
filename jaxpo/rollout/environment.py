"""What an environment is, and how its calls are kept from stopping a run."""

import collections
import contextlib
import ctypes
import dataclasses
import math
import numbers
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxpo.codec import stored_by_name
from jaxpo.data import rows
from jaxpo.data.sources import Row, Task
from jaxpo.data.tokenizers import Messages
from jaxpo.errors import InputError, require, require_at_least
from jaxpo.usercode import Function, describe_failure, name_of


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Feedback:
    """An environment's answer to an action.

    Attributes:
        observation: What the agent reads next: text, or messages such as a tool's.
        reward: What this action earned. An episode's reward is the sum over its turns.
        done: Whether the episode is over.
        valid: False if the action could not be understood. It is only counted.
        instead: The action that was carried out in place of the agent's. The agent then reads it as its own.
        takes_turn: False if this action does not count towards the limit of turns.
    """

    observation: str | Messages = ""
    reward: float = 0.0
    done: bool = False
    valid: bool = True
    instead: str | None = None
    takes_turn: bool = True

    @property
    def text(self) -> str:
        if isinstance(self.observation, str):
            return self.observation
        return "\n".join(str(message["content"]) for message in self.observation)


@dataclasses.dataclass(frozen=True)
class Environment:
    """A world that answers text. Its state is a value: `step` returns a new one and never changes the old.

    Attributes:
        reset: `reset(row) -> (state, prompt)`, called once for each row. The prompt is text or messages.
        step: `step(state, action) -> (state, Feedback)`.
        turns: The most actions in an episode.
        expert: `expert(state) -> action`, whose episodes `sft` imitates.
        tools: JSON schemas for the chat template.
        threads: How many steps may run at once.
        seconds: A step that takes longer costs its episode.
        version: Changes when the world does, as a digest of its files would. A resume must find the same.
    """

    reset: Callable[[Row], tuple[Any, str | Messages]]
    step: Callable[[Any, str], tuple[Any, Feedback]]
    turns: int = 10
    expert: Callable[[Any], str] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    threads: int = 1
    seconds: float = 60.0
    version: str = ""

    def __post_init__(self) -> None:
        require_at_least(1, **{"env.turns": self.turns, "env.threads": self.threads})
        require(self.seconds > 0, f"An environment's seconds must be positive, not {self.seconds}.")


def build(function: Function) -> Environment:
    """What `--env` names."""
    about = f"The environment {name_of(function)}"
    try:
        environment = function()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{about} failed: {describe_failure(error)}") from error
    require(isinstance(environment, Environment), f"{about} must return a jaxpo.Environment(reset, step).")
    return environment


def started(environment: Environment, task: Task, with_expert: bool) -> Task:
    """The task with its first state, and the opening as its prompt. The expert's first action is its completion."""
    with rows.located(task):
        try:
            result = environment.reset(task.row)
            require(isinstance(result, tuple) and len(result) == 2, "reset must return (state, prompt).")
            added = {"prompt": result[1]} | ({"tools": list(environment.tools)} if environment.tools else {})
            if with_expert and environment.expert is not None:
                added["completion"] = environment.expert(result[0])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the environment failed to start: {describe_failure(error)}") from error
    return dataclasses.replace(task, row={**task.row, **added}, start=result[0])


class _Abandoned(BaseException):
    """Raised in a step that has run out of time, to end it if it is still running Python."""


def step_all(environment: Environment, moves: Sequence[tuple[Any, str]]) -> list[tuple[Any, Feedback] | str]:
    """For each state and action, the next state and its feedback, or why there is none."""
    waiting, running = collections.deque(range(len(moves))), dict[int, tuple[float, int]]()
    results, finished = dict[int, tuple[Any, Feedback] | str](), threading.Event()

    def settle(index: int, result: tuple[Any, Feedback] | str) -> bool:
        """A step's thread and the watcher may both try, and only the first is heard."""
        if is_first := running.pop(index, None) is not None:
            results[index] = result
            if len(results) == len(moves):
                finished.set()
        return is_first

    def work() -> None:
        with contextlib.suppress(IndexError, _Abandoned):  # nothing is waiting, or another thread has taken over
            while True:
                index = waiting.popleft()
                running[index] = time.monotonic() + environment.seconds, threading.get_ident()
                if not settle(index, _step(environment, *moves[index])):
                    return

    def hire() -> None:
        # A daemon, unlike a pool's thread, lets the process end while a step hangs.
        threading.Thread(target=work, name="jaxpo-env", daemon=True).start()

    too_slow = f"a step took more than {environment.seconds:g} seconds"
    for _ in range(min(environment.threads, len(moves))):
        hire()
    try:
        while len(results) < len(moves):
            started = running.copy()
            soonest = min(
                (deadline for deadline, _ in started.values()), default=time.monotonic() + environment.seconds
            )
            finished.wait(soonest - time.monotonic())
            for index, (deadline, ident) in started.items():
                if deadline <= time.monotonic() and settle(index, too_slow):
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(_Abandoned))
                    hire()
    finally:
        waiting.clear()  # after Ctrl-C
    return [results[index] for index in range(len(moves))]


def _step(environment: Environment, state: Any, action: str) -> tuple[Any, Feedback] | str:
    try:
        return _checked(environment.step(state, action))
    except BaseException as error:  # sys.exit in a step must cost no more than any other failure
        return str(error) if isinstance(error, InputError) else describe_failure(error)


def _checked(result: Any) -> tuple[Any, Feedback]:
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Feedback)
    require(is_pair, f"step must return (state, jaxpo.Feedback(...)), not {result!r:.60}")
    state, feedback = result
    is_finite = isinstance(feedback.reward, numbers.Real) and math.isfinite(feedback.reward)
    require(is_finite, f"a reward must be a finite number, not {feedback.reward!r:.60}")
    require(isinstance(feedback.instead, str | None), f"instead must be text, not {feedback.instead!r:.60}")
    if feedback.observation != "":
        rows.check_text_or_messages({"observation": feedback.observation}, "observation")
    return state, dataclasses.replace(feedback, reward=float(feedback.reward))
