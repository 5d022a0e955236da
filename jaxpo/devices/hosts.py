"""Several hosts as one. Each runs the same program on the same gathered values, so all reach the same decisions."""

import collections
import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpo import codec
from jaxpo.devices.signals import undisturbed
from jaxpo.errors import InputError, first_line, require, require_at_least

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_TO_NOTICE_A_DEATH = 30
_LEAST_MESSAGE = 1024  # bytes; each size is compiled
_thread = threading.local()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """The processes that train together. Those of a TPU pod or of one `srun` find each other without these.

    Attributes:
        hosts: How many processes there are. At 1, a pod or Slurm is ignored.
        host_id: This one's number, from 0.
        coordinator: ADDRESS:PORT of host 0, at which it waits for the others.
    """

    hosts: int | None = None
    host_id: int | None = None
    coordinator: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, hosts=self.hosts)
        given = [self.host_id is not None, self.coordinator is not None]
        require(given == [(self.hosts or 1) > 1] * 2, "--host-id, --coordinator and --hosts above 1 go together.")
        if self.hosts and self.host_id is not None:
            require(
                0 <= self.host_id < self.hosts, f"--host-id must be from 0 to {self.hosts - 1}, not {self.host_id}."
            )
            is_address = re.fullmatch(r"\S+:\d{1,5}", str(self.coordinator))
            require(is_address, f"--coordinator must be ADDRESS:PORT, as in 10.0.0.1:1234, not {self.coordinator!r}.")

    def settings(self) -> dict[str, Any] | None:
        """For `jax.distributed.initialize`, or None if this process trains alone."""
        if self.hosts is not None:
            named = {"num_processes": self.hosts, "process_id": self.host_id, "coordinator_address": self.coordinator}
            if re.match(r"127\.|localhost:", self.coordinator or ""):  # JAX would listen on every interface
                named["coordinator_bind_address"] = self.coordinator
            return named | {"cluster_detection_method": "deactivate"} if self.hosts > 1 else None
        if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            # JAX gives task n GPU n alone, which is right only if tasks share a node and each sees all its GPUs.
            visible = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
            nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 0))
            has_own = visible == 1 or tasks == nodes or "SLURM_GPUS_PER_TASK" in os.environ
            own = {"local_device_ids": list(range(visible))} if has_own and "CUDA_VISIBLE_DEVICES" in os.environ else {}
            return {"cluster_detection_method": "slurm", **own}
        is_tpu = "TPU_ML_PLATFORM" in os.environ and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")  # JAX sets it
        return {} if is_tpu and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ",") else None

    def connect(self) -> None:
        if not jax.distributed.is_initialized() and (settings := self.settings()) is not None:
            self._initialize(settings)
            counts = sorted(collections.Counter(device.process_index for device in jax.devices()).items())
            listed = ", ".join(f"host {host} has {count}" for host, count in counts)
            require(
                len({count for _, count in counts}) == 1, f"Every host needs as many devices as the others: {listed}."
            )
        if jax.distributed.is_initialized() and jax.default_backend() != "tpu":
            # With cached programs, JAX 0.12's CPU hosts wait for each other for ever. GPU hosts tune their kernels
            # together, so there one that found a program cached would leave the others waiting.
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()

    @staticmethod
    def _initialize(settings: dict[str, Any]) -> None:
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the run loop
        timeouts: Any = dict.fromkeys(
            ("heartbeat_timeout_seconds", "shutdown_timeout_seconds"), _SECONDS_TO_NOTICE_A_DEATH
        )
        try:
            jax.distributed.initialize(**settings, **timeouts)
        except (ValueError, RuntimeError) as error:
            if settings or jax.process_count() > 1:  # otherwise a TPU that is in no pod
                advice = "Compute nothing with JAX before training starts. --hosts 1 trains alone."
                raise InputError(f"The hosts could not connect: {first_line(error)} {advice}") from error


def is_first() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def fetch(arrays: Any) -> Any:
    """`jax.device_get`, also for arrays that are split between hosts. Every host must call it."""

    def whole(array: Any) -> Any:
        is_split = isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)
        return multihost_utils.process_allgather(array, tiled=True) if is_split else array

    return jax.device_get(jax.tree.map(whole, arrays))


def in_pieces(weight: jax.Array, is_stacked: bool) -> Iterator[np.ndarray]:
    """Whole, or a layer at a time, because gathering puts all of an array on every device. Every host must iterate."""
    if is_stacked:
        for layer in range(len(weight)):
            yield fetch(weight[layer])
    else:
        yield fetch(weight)


def gather(value: Item) -> list[Item]:
    """Each host's value, on every host."""
    return on_each(lambda: value)


@contextlib.contextmanager
def confined_to(mesh: Mesh) -> Iterator[None]:
    """This thread's small computations and its messages between hosts use only the mesh's devices.

    Two threads that shared devices could start their collectives in a different order on each host, and hang.
    """
    outer, _thread.mesh = getattr(_thread, "mesh", None), mesh
    try:
        with jax.default_device(mesh.local_devices[0]):
            yield
    finally:
        _thread.mesh = outer


def _from_every_host(values: np.ndarray) -> np.ndarray:
    if (mesh := getattr(_thread, "mesh", None)) is None:
        return np.asarray(multihost_utils.process_allgather(values))
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    by_host = NamedSharding(
        Mesh(np.reshape(devices, (jax.process_count(), -1)), ("host", "own")), PartitionSpec("host")
    )
    shape = (jax.process_count(), *values.shape)
    return np.asarray(fetch(jax.make_array_from_callback(shape, by_host, lambda _: values[None])))


def _exchange(message: bytes) -> list[bytes]:
    lengths = _from_every_host(np.array(len(message), np.int32))
    size = 1 << (max(int(lengths.max()), _LEAST_MESSAGE) - 1).bit_length()
    padded = _from_every_host(np.frombuffer(message.ljust(size), np.uint8))
    return [one[:length].tobytes() for one, length in zip(padded, lengths, strict=True)]


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Each host's result of work that it does alone. Bad input on one is raised on all, so that none waits for it."""
    if jax.process_count() == 1:
        return [work()]
    try:
        message = codec.to_bytes([work(), None])
    except (InputError, OSError) as error:
        message = codec.to_bytes([None, str(error)])
    outcomes = list(map(codec.from_bytes, _exchange(message)))
    for host, (_, problem) in enumerate(outcomes):
        require(problem is None, f"{problem} (on host {host})")
    return [result for result, _ in outcomes]


def together(work: Callable[[], Result]) -> Result:
    """Like `on_each`, for a result that stays on its host."""
    own: list[Result] = []
    on_each(lambda: own.append(work()))
    return own[0]


def on_first(work: Callable[[], Result]) -> Result:
    found: Any = on_each(lambda: work() if is_first() else None)[0]
    return found


def shared_out(
    work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], groups: Sequence[Hashable]
) -> list[Result]:
    """A result for each item, on every host. Each does its share of the items, and a group is never split."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    owners = [numbers[group] % jax.process_count() for group in groups]
    own = [item for item, owner in zip(items, owners, strict=True) if owner == jax.process_index()]
    shares = list(map(iter, on_each(lambda: undisturbed(lambda: work(own)) if own else [])))
    return [next(shares[owner]) for owner in owners]
