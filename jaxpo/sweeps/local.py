"""Jobs in several processes on this machine, each with its own devices and cores."""

import collections
import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import cloudpickle
import loky

from jaxpo.errors import InputError, require
from jaxpo.sweeps import record, worker
from jaxpo.sweeps.jobs import Job, execute, rehearse

# loky would take a worker's compiled programs for a leak, and replace it.
_NO_RECYCLING = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
_FIRST_TPU_PORT = 8476


class Share(NamedTuple):
    """One worker's part of the machine."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()


def divide(
    workers: int, backend: str, devices: int, cores: Sequence[int], environment: Mapping[str, str]
) -> list[Share]:
    """Equal shares of the accelerators, and of the cores if there are enough to go round."""
    each, cores_each = devices // workers, len(cores) // workers
    if backend != "cpu":
        about = f"--workers {workers} must divide the {devices} {backend.upper()} devices evenly."
        require(each and each * workers == devices, about)
        require(backend != "tpu" or each in _TPU_BOUNDS, f"--workers {workers}: a worker takes 1, 2 or 4 TPU chips.")
    variable = "TPU_VISIBLE_CHIPS" if backend == "tpu" else "CUDA_VISIBLE_DEVICES"
    names = environment[variable].split(",") if environment.get(variable) else [str(n) for n in range(devices)]
    shares = []
    for number in range(workers):
        own = {} if backend == "cpu" else {variable: ",".join(names[number * each : (number + 1) * each])}
        if backend == "tpu":
            port = _FIRST_TPU_PORT + number
            own |= {"TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS[each], "TPU_PROCESS_BOUNDS": "1,1,1"}
            own |= {"TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{port}", "TPU_MESH_CONTROLLER_PORT": str(port)}
        shares.append(Share(own, tuple(cores[number * cores_each : (number + 1) * cores_each])))
    return shares


def pickled(jobs: Any) -> bytes:
    try:
        return cloudpickle.dumps(jobs)
    except Exception as error:
        fix = "Name it as file.py:function."
        raise InputError(f"A function in this sweep cannot be sent to another process: {error}. {fix}") from error


class Workers:
    """Each is a pool of one process, so that it has its own share, and a crash costs the others nothing."""

    def __init__(
        self, jobs: Mapping[str, Job], count: int, shares: Sequence[Share] | None = None, quiet: bool = True
    ) -> None:
        self._quiet = quiet
        self._jobs, self._count, self._shares = pickled(jobs), count, shares
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}
        self._busy: dict[futures.Future[None], tuple[int, Job]] = {}

    def check(self, jobs: Sequence[Job], rehearsal: Callable[[Job], Any] = rehearse) -> None:
        for _, crash in self._map(rehearsal, jobs):
            require(crash is None, str(crash))

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        quiet = self._quiet or len(jobs) > 1  # or their lines would mingle
        for job, crash in self._map(functools.partial(execute, quiet=quiet), jobs):
            if crash is not None:
                record.write_error(job.sweep, job.name, crash)
            yield job

    def close(self) -> None:
        busy = {number for number, _ in self._busy.values()}
        while self._pools:
            number, pool = self._pools.popitem()
            with contextlib.suppress(loky.BrokenProcessPool):
                pool.submit(worker.end_soon)
            pool.shutdown(kill_workers=number in busy)

    def _map(self, action: Callable[[Job], Any], jobs: Sequence[Job]) -> Iterator[tuple[Job, str | None]]:
        """Each job as it ends, with a message if its process died."""
        waiting, free = collections.deque(jobs), collections.deque(range(self._count))
        while waiting or self._busy:
            while waiting and free:
                number, job = free.popleft(), waiting.popleft()
                self._busy[self._submit(number, action, job)] = number, job
            for future in futures.wait(self._busy, return_when=futures.FIRST_COMPLETED).done:
                number, job = self._busy.pop(future)
                free.append(number)
                try:
                    future.result()
                    crash = None
                except (loky.BrokenProcessPool, SystemExit) as error:
                    self._pools.pop(number).shutdown(kill_workers=True)
                    crash = _cause_of(error)
                yield job, crash

    def _submit(self, number: int, action: Callable[[Job], Any], job: Job) -> futures.Future[None]:
        try:
            return self._pool(number).submit(worker.perform, action, self._jobs, job.name)
        except loky.BrokenProcessPool:  # it died while it was idle
            self._pools.pop(number).shutdown(kill_workers=True)
            return self._pool(number).submit(worker.perform, action, self._jobs, job.name)

    def _pool(self, number: int) -> loky.ProcessPoolExecutor:
        if self._shares is None:
            cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
            self._shares = divide(self._count, *_devices(), cores, os.environ)
        if number not in self._pools:
            share = self._shares[number]
            self._pools[number] = loky.ProcessPoolExecutor(
                1, initializer=worker.start, initargs=(share.cores, os.getpid()), env=share.environment | _NO_RECYCLING
            )
        return self._pools[number]


def _cause_of(crash: BaseException) -> str:
    if isinstance(crash, SystemExit):
        return f"A worker process exited with status {crash.code}."
    named = re.search(r"\{(\w+\(-?\d+\))\}", str(crash))  # loky gives the exit code only in its message
    if named is None:
        return "A worker process died."
    hint = ", perhaps for want of memory" if named[1].startswith("SIGKILL") else ""
    return f"A worker process was ended by {named[1]}{hint}."


def _devices() -> tuple[str, int]:
    """Asked of another process, because the one that asks holds on to the accelerators."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend(), jax.local_device_count())"]
    answer = subprocess.run(probe, capture_output=True, text=True, check=False)
    require(answer.returncode == 0, f"JAX does not start in a new process: {answer.stderr.strip().splitlines()[-1:]}")
    backend, count = answer.stdout.split()[-2:]
    return backend, int(count)
