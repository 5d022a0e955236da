"""Checksums of a checkpoint's arrays. Orbax checks only its index, and would load damaged weights in silence."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.devices import hosts

MODULUS = 2**32
_WORTH_COMPILING = 2**24  # bytes


def checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """The sum of each array's bits, which is the same on any mesh, by its name and type. Every host must call it."""
    shares = hosts.gather({label(name, array.dtype): _own_share(array) for name, array in arrays.items()})
    return {name: sum(share[name] for share in shares) % MODULUS for name in shares[0]}


def label(name: str, dtype: Any) -> str:
    return f"{name} ({dtype})"


def sum_of_bits(values: np.ndarray) -> int:
    return int(values.ravel().view(f"u{min(values.itemsize, 4)}").sum(dtype=np.uint32))


def _own_share(array: Any) -> int:
    """Between them, the hosts count every element once."""
    if not isinstance(array, jax.Array):
        return sum_of_bits(np.asarray(array)) if hosts.is_first() else 0
    total = 0
    for shard in array.addressable_shards:
        if shard.replica_id != 0:
            continue
        if shard.data.nbytes >= _WORTH_COMPILING:
            total += int(_summed_on_device(shard.data))
        else:
            # Of a copy, because an array keeps whatever is fetched from it for as long as it lives.
            total += sum_of_bits(np.asarray(jax.device_put(shard.data, shard.device, may_alias=False)))
    return total


@jax.jit
def _summed_on_device(values: jax.Array) -> jax.Array:
    return values.view(f"uint{8 * min(values.itemsize, 4)}").sum(dtype=jnp.uint32)
