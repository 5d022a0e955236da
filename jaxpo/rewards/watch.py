"""Name a call of the user's that has gone on for long, so that a run is never just silent."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE = 15.0  # seconds; it doubles after each warning

logger = logging.getLogger("jaxpo")


@contextlib.contextmanager
def watching(current: Callable[[], tuple[object, str]]) -> Iterator[None]:
    """`current` gives something that tells the call in progress from any other, and what to call it."""
    ended = threading.Event()

    def watch() -> None:
        call, since, patience = current()[0], time.monotonic(), PATIENCE
        while not ended.wait(PATIENCE / 15):
            latest, name = current()
            if latest != call:
                call, since = latest, time.monotonic()
            elif (waited := time.monotonic() - since) > patience:
                logger.warning("%s has not returned after %.0f s.", name, waited)
                patience *= 2

    threading.Thread(target=watch, name="jaxpo-watch", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
