"""Ctrl-C, and SIGTERM, by which a scheduler announces a preemption, wait for the end of the step and a checkpoint."""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

import jax

Result = TypeVar("Result")
TERMINATED = 128 + signal.SIGTERM  # as an exit status
# Held while a checkpoint is written from another thread. The main thread takes it before it logs or updates weights.
SAVING = threading.RLock()


def _note(asked: threading.Event, *_: object) -> None:
    asked.set()
    if getattr(signal.getsignal(signal.SIGPROF), "func", None) is _give_way:
        signal.setitimer(signal.ITIMER_PROF, 1.0, 0.05)


def _give_way(is_users: Callable[[FrameType | None], object], _: int, frame: FrameType | None) -> None:
    """A regular expression that backtracks lets no other thread run, but it does call signal handlers."""
    if is_users(frame):
        time.sleep(0.25)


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
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)


@contextlib.contextmanager
def listening(
    on_termination: Callable[[threading.Event], None], is_users: Callable[[FrameType | None], object]
) -> Iterator[None]:
    """Call this on a thread of its own at SIGTERM, with an event that is set when the block ends.

    A handler would wait for the main thread, which may be inside a call that never returns.
    """
    is_ours = getattr(signal.getsignal(signal.SIGTERM), "func", None) is _note
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    (heard, told), ended = socket.socketpair(), threading.Event()

    def listen() -> None:
        with heard:
            while numbers := heard.recv(64):
                if signal.SIGTERM in numbers:
                    on_termination(ended)

    if is_free := signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        signal.signal(signal.SIGPROF, functools.partial(_give_way, is_users))
        signal.siginterrupt(signal.SIGPROF, False)
    told.setblocking(False)
    earlier = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=listen, name="jaxpo-signals", daemon=True).start()
    try:
        yield
    finally:
        with SAVING:
            ended.set()
        if is_free:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, signal.SIG_IGN)  # discards one that is on its way
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.set_wakeup_fd(earlier)
        told.close()


@contextlib.contextmanager
def deferred_termination() -> Iterator[threading.Event]:
    """An event that either signal sets. If it is set when the block ends, the signal then has its usual effect.

    A second Ctrl-C does not wait. A program that has its own handler keeps it.
    """
    asked, interrupted = threading.Event(), threading.Event()

    def note_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()
        asked.set()
        os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop now.\n")  # a print may be under way

    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, functools.partial(_note, asked))
    if has_interrupt := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, note_interrupt)
    try:
        yield asked
        if asked.is_set():
            jax.distributed.shutdown()  # or the other hosts would report this one's exit as a crash
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if has_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
    if asked.is_set():
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(TERMINATED)  # the first process of a container is immune to the signal
