"""The `data` x `fsdp` x `tensor` device mesh, and the one table from logical axes to its axes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxpo.errors import InputError, Unavailable, did_you_mean, require

AXES = ("data", "fsdp", "tensor")

_MESH_AXES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "positions": ("tensor",),
    "vocab": ("tensor",),
}


def read_sizes(spec: str) -> dict[str, int]:
    """Sizes of all three axes from text such as `data=2,fsdp=4`."""
    sizes: dict[str, int] = {}
    for part in spec.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9]\d*)\s*", part)
        if match is None:
            raise InputError(f"--mesh {spec}: {part!r} is not AXIS=SIZE with a size of 1 or more, as in data=2,fsdp=2.")
        axis = match[1]
        known = f"The axes are {', '.join(AXES)}.{did_you_mean(axis, AXES)}"
        require(axis in AXES, f"--mesh {spec}: there is no axis {axis!r}. {known}")
        require(axis not in sizes, f"--mesh {spec} gives {axis} twice.")
        sizes[axis] = int(match[2])
    return {axis: sizes.get(axis, 1) for axis in AXES}


def parse_mesh(spec: str, sampler_devices: int = 0) -> dict[str, int]:
    """Those sizes, checked against the devices present."""
    sizes = read_sizes(spec)
    needed, present = math.prod(sizes.values()) + sampler_devices, jax.device_count()
    asked = f"--mesh {spec} with --sampler-devices {sampler_devices}" if sampler_devices else f"--mesh {spec}"
    require_devices(needed, asked)
    idle = f"{asked} takes {needed} devices, but a run on several hosts must use all their {present}."
    require(needed == present or jax.process_count() == 1, idle)
    return sizes


def require_devices(needed: int, asked: str) -> None:
    hint = f" Set JAX_NUM_CPU_DEVICES={needed} to simulate them." if jax.default_backend() == "cpu" else ""
    if needed > jax.device_count():
        raise Unavailable(f"{asked} needs {needed} devices, but this machine has {jax.device_count()}.{hint}")


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any] | None = None) -> Mesh:
    shape = tuple(sizes.get(axis, 1) for axis in AXES)
    chosen = (devices or jax.devices())[: math.prod(shape)]
    if len({getattr(device, "slice_index", 0) for device in chosen}) > 1:
        # GPU hosts, or TPU slices. In this order `tensor` stays within one, and `data` goes across the slow links.
        grid = np.array(chosen).reshape(shape)
    else:
        grid = mesh_utils.create_device_mesh(shape, chosen, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def is_on_cpu(mesh: Mesh) -> bool:
    """A mesh that is only planned for has no devices."""
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu"


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in _MESH_AXES["batch"])


def spec_for(mesh: Mesh, shape: Sequence[int], logical: Sequence[str | None]) -> PartitionSpec:
    """How the mesh splits an array whose leading axes have these logical names.

    An axis that the mesh does not divide, such as an odd vocabulary, is replicated.
    """
    spec = []
    for size, name in zip(shape, logical, strict=False):
        axes = _MESH_AXES[name] if name else ()
        spec.append(axes if axes and size % math.prod(mesh.shape[axis] for axis in axes) == 0 else None)
    return PartitionSpec(*spec)


def sharding_for(mesh: Mesh, shape: Sequence[int], logical: Sequence[str | None]) -> NamedSharding:
    return NamedSharding(mesh, spec_for(mesh, shape, logical))


def put_on_mesh(arrays: Any, mesh: Mesh, *logical: str | None) -> Any:
    """NumPy arrays that every host has, on the mesh. Each host hands its own devices their parts."""
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(
            array.shape, sharding_for(mesh, array.shape, logical), array.__getitem__
        ),
        arrays,
    )


def constrain(array: jax.Array, mesh: Mesh, *logical: str | None) -> jax.Array:
    if mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, sharding_for(mesh, array.shape, logical))


def on_each_device(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """For kernels and for loops whose length depends on the device's own data, neither of which XLA can split."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
