"""How fast a step was, and the trace that `--profile` writes."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from jaxpo.devices import meter
from jaxpo.rollout.episodes import Episode
from jaxpo.runs import bucket
from jaxpo.runs.workload import Workload

PROFILE = "profile"


class Stopwatch:
    """Starts when it is made."""

    def __init__(self, setup: Workload) -> None:
        self._setup = setup
        meter.take()
        self._started = time.perf_counter()

    def read(self, episodes: Sequence[Episode]) -> dict[str, float]:
        seconds, phases = time.perf_counter() - self._started, meter.take()
        throughput = self._setup.throughput(episodes, seconds, phases.pop(meter.FLOPS, 0.0))
        return {"step_seconds": seconds, **phases, **throughput}


@contextlib.contextmanager
def traced(run: Path, step: int) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # every Python call would drown the rest
    with (
        jax.profiler.trace(run / PROFILE, create_perfetto_trace=True, profiler_options=options),
        jax.profiler.StepTraceAnnotation("step", step_num=step),
    ):
        yield
    bucket.upload(run, [str(file.relative_to(run)) for file in (run / PROFILE).rglob("*") if file.is_file()])
