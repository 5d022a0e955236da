"""Two sets of devices, one that samples and one that trains, and the weights' way from one to the other.

Every host has devices in both. So every host still runs every program, and weights cross over within a host.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpo.devices import hosts, meter
from jaxpo.devices.mesh import make_mesh, require_devices
from jaxpo.errors import require

Result = TypeVar("Result")

_connected: set[Mesh] = set()


def divide(sampler_devices: int) -> tuple[list[Any], list[Any]]:
    """The devices that sample, which are the first of each host's, and the others."""
    asked, host_count = f"--sampler-devices {sampler_devices}", jax.process_count()
    require(sampler_devices % host_count == 0, f"{asked} cannot be shared equally between {host_count} hosts.")
    require_devices(sampler_devices + host_count, f"{asked}, with a device on each host left to train,")
    sampling = []
    for host in range(host_count):
        sampling += [device for device in jax.devices() if device.process_index == host][
            : sampler_devices // host_count
        ]
    return sampling, [device for device in jax.devices() if device not in sampling]


def sampling_mesh(devices: Sequence[Any], training: Mesh) -> Mesh:
    """It has no `fsdp`, because a sampler would gather the weights anyway."""
    parts, host_count = training.shape["tensor"], jax.process_count()
    require(
        len(devices) % (parts * host_count) == training.size % (parts * host_count) == 0,
        f"With tensor={parts} in --mesh, each host needs a multiple of {parts} devices to sample, and to train. "
        f"It has {len(devices) // host_count} and {training.size // host_count}.",
    )
    return make_mesh({"data": len(devices) // parts, "tensor": parts}, devices)


def copied(weights: Any, like: Any) -> Any:
    """The training devices' weights, in the types and shardings of `like`. One at a time is gathered."""

    def copy(weight: jax.Array, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        assert isinstance(weight.sharding, NamedSharding)
        along_tensor = PartitionSpec(
            *(axis if axis in ("tensor", ("tensor",)) else None for axis in leaf.sharding.spec)
        )
        gathered = _gathering(leaf.dtype, NamedSharding(weight.sharding.mesh, along_tensor))(weight)
        sources = {str(shard.index): shard.data for shard in gathered.addressable_shards}
        targets = leaf.sharding.addressable_devices_indices_map(leaf.shape)
        parts = [jax.device_put(sources[str(index)], device, may_alias=False) for device, index in targets.items()]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, parts).block_until_ready()

    return jax.tree.map(copy, weights, like)


@functools.cache
def _gathering(dtype: Any, sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda weight: weight.astype(dtype), out_shardings=sharding)


def _would_queue(mesh: Mesh) -> bool:
    """A CPU runs programs of several devices one by one, so hosts that queued them differently would hang."""
    return jax.process_count() > 1 and jax.default_backend() == "cpu" and len(mesh.local_devices) > 1


def beside(work: Callable[[], Result], mesh: Mesh, meanwhile: Callable[[], None]) -> Result:
    """Do the work on this mesh, from a second thread: on a GPU, a program with a loop holds its caller up."""

    def measured() -> tuple[Result, dict[str, float]]:
        with hosts.confined_to(mesh):
            return work(), meter.take()

    with ThreadPoolExecutor(1, "jaxpo-update") as pool:
        future = pool.submit(measured)
        # A mesh's first collectives open its links, which two threads must not do in different orders.
        if mesh not in _connected or _would_queue(mesh):
            wait([future])
            _connected.add(mesh)
        meanwhile()
        result, amounts = future.result()
    meter.add(amounts)
    return result
