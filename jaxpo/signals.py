"""SIGTERM, by which a scheduler announces a preemption, waits for the end of the step and a checkpoint."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

Result = TypeVar("Result")
TERMINATED = 128 + signal.SIGTERM  # as an exit status


def _note(asked: threading.Event, *_: object) -> None:
    asked.set()


def _is_asked() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return isinstance(handler, functools.partial) and handler.func is _note and handler.args[0].is_set()


def undisturbed(work: Callable[[], Result]) -> Result:
    """Work that the signal interrupted is done again: a scheduler also sends it to the work's own processes."""
    if _is_asked():
        return work()
    try:
        result = work()
    except Exception:
        if not _is_asked():
            raise
    return work() if _is_asked() else result


def _restore_in_child() -> None:
    """A reward may fork a process, and must be able to end it."""
    if getattr(signal.getsignal(signal.SIGTERM), "func", None) is _note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)


@contextlib.contextmanager
def deferred_termination() -> Iterator[threading.Event]:
    """An event that the signal sets. If it is set when the block ends, the process then dies of the signal.

    A program that has its own handler keeps it.
    """
    asked = threading.Event()
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, functools.partial(_note, asked))
    try:
        yield asked
        if asked.is_set():
            jax.distributed.shutdown()  # or the other hosts would report this one's exit as a crash
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if asked.is_set():
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(TERMINATED)  # the first process of a container is immune to the signal
