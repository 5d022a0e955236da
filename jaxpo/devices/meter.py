"""Running totals of this thread's work, which the run loop reads before and after each step."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

import jax

FLOPS = "model_flops"


class _Totals(threading.local):
    def __init__(self) -> None:
        self.amounts: dict[str, float] = collections.defaultdict(float)
        self.phase: str | None = None
        self.since = 0.0

    def enter(self, phase: str | None) -> None:
        now = time.perf_counter()
        if self.phase is not None:
            self.amounts[f"{self.phase}_seconds"] += now - self.since
        self.phase, self.since = phase, now


_totals = _Totals()


def add_flops(count: float) -> None:
    _totals.amounts[FLOPS] += count


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Time spent in an inner phase counts for that one alone. A profile shows it under the same name."""
    outer = _totals.phase
    _totals.enter(name)
    try:
        with jax.profiler.TraceAnnotation(name):
            yield
    finally:
        _totals.enter(outer)


def add(amounts: Mapping[str, float]) -> None:
    """What another thread has taken."""
    for name, amount in amounts.items():
        _totals.amounts[name] += amount


def take() -> dict[str, float]:
    """The totals since the last call."""
    amounts = dict(_totals.amounts)
    _totals.amounts.clear()
    return amounts
