"""Progress on standard error: a bar on a terminal, and a line now and then in a log file."""

import collections
import datetime
import difflib
import itertools
import logging
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10
_UNANNOUNCED_ROWS = 2048

Item = TypeVar("Item")

logger = logging.getLogger("jaxpo")


def counted(items: Iterable[Item], activity: str, total: int | None, quiet: bool) -> Iterator[Item]:
    """The items, with a bar while there are many to go through."""
    remaining, started = iter(items), time.monotonic()
    yield from itertools.islice(remaining, _UNANNOUNCED_ROWS)
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    columns = (TextColumn(activity), BarColumn(bar_width=16), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(activity, total=total)
    try:
        for done in itertools.count(_UNANNOUNCED_ROWS, 256):
            if not (part := list(itertools.islice(remaining, 256))):
                return
            if console.is_terminal and not quiet:
                bar.start()
                bar.update(task, completed=done)
            elif time.monotonic() > started + _SECONDS_BETWEEN_LINES / 2:
                console.print(f"{activity}: {done:,}" + (f" of {total:,}" if total else ""))
                started = time.monotonic()
            yield from part
    finally:
        if bar.live.is_started:
            bar.stop()


def _warn_of_misspelt(headlines: Sequence[str], metrics: Mapping[str, float]) -> None:
    """Only where another name is very near, since a metric may be logged in later steps alone."""
    for name in headlines:
        if name not in metrics and (near := difflib.get_close_matches(name, metrics, 1, cutoff=0.85)):
            logger.warning("The headline %r is not among this step's metrics. Did you mean %r?", name, near[0])


class Display:
    def __init__(self, done: int, steps: int, quiet: bool, headlines: Sequence[str] = ()) -> None:
        self._headlines = headlines
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        columns = (MofNCompleteColumn(), BarColumn(bar_width=16), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, disable=quiet or not self._console.is_terminal)
        self._task = self._bar.add_task("compiling", total=steps, completed=done)
        self._steps, self._latest = steps, ""
        self._seconds: collections.deque[float] = collections.deque(maxlen=20)
        self._printed_at = -float("inf")
        self._bar.start()

    def say(self, text: str) -> None:
        self._console.print(text)

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._seconds:
            _warn_of_misspelt(self._headlines, metrics)
        self._seconds.append(metrics["step_seconds"])
        # The median passes over the steps that compiled.
        left = datetime.timedelta(seconds=round(statistics.median_low(self._seconds) * (self._steps - step)))
        shown = (*self._headlines, "reward" if "reward" in metrics else "loss")
        headline = "".join(f"{name} {metrics[name]:.3f}  " for name in dict.fromkeys(shown) if name in metrics)
        rate = f"{metrics['tokens_per_second']:,.0f} tokens/s  " if "tokens_per_second" in metrics else ""
        text = f"{headline}{rate}{left} left"
        self._latest = text
        self._bar.update(self._task, completed=step, description=text)
        is_due = step == self._steps or time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES
        if is_due and not self._console.is_terminal:
            self._printed_at = time.monotonic()
            self.say(f"step {step}/{self._steps}  {text}")

    def evaluated(self, step: int, metrics: Mapping[str, float]) -> None:
        self.doing(self._latest)
        shown = ("reward", "loss", "accuracy", "auc", *self._headlines)
        for name, value in metrics.items():
            if name.rpartition("/")[2] in shown or name.partition("/")[2] in shown:
                spread = f" +/- {metrics[f'{name}_stderr']:.3f}" if f"{name}_stderr" in metrics else ""
                if f"{name}_low" in metrics:
                    spread = f" ({metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f})"
                self.say(f"step {step}  {name} {value:.3f}{spread}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
