"""Inside a process that runs a sweep's jobs, and so keeps its compiled programs from one to the next.

Nothing here imports JAX, which sizes its thread pool by the cores that the process has been given.
"""

import functools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_EXIT = 10


def start(cores: Sequence[int], sweep_id: int) -> None:
    def end_with_the_sweep() -> None:
        while os.getppid() == sweep_id:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep ends its workers itself, unless it is killed
    threading.Thread(target=end_with_the_sweep, daemon=True).start()
    if cores:
        os.sched_setaffinity(0, cores)


def end_soon() -> None:
    """A thread of the user's could keep the process from exiting."""
    timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])
    timer.daemon = True
    timer.start()


def perform(action: Callable[[Any], Any], jobs: bytes, name: str) -> None:
    multiprocessing.set_start_method(None, force=True)  # loky sets its own, under which a user's processes fail
    action(_unpickled(jobs)[name])


@functools.cache
def _unpickled(jobs: bytes) -> Any:
    """Once, because a function that was unpickled again would be compiled again."""
    return pickle.loads(jobs)
