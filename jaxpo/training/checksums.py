"""Checksums of a checkpoint's arrays. Orbax checks only its index, and would load damaged weights in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxpo import hosts


def checksums(arrays: Mapping[str, Any]) -> dict[str, int]:
    """The sum of each array's bits, which is the same on any mesh, by its name and type. Every host must call it."""
    own = {f"{name} ({array.dtype})": sum(map(_sum_of_bits, _own_parts(array))) for name, array in arrays.items()}
    shares = hosts.gather(own)
    return {name: sum(share[name] for share in shares) % 2**32 for name in own}


def _own_parts(array: Any) -> Iterator[np.ndarray]:
    """Between them, the hosts give every element once."""
    if not isinstance(array, jax.Array):
        yield from [np.asarray(array)] * hosts.is_first()
        return
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            # Of a copy, because an array keeps whatever is fetched from it for as long as it lives.
            yield np.asarray(jax.device_put(shard.data, shard.device, may_alias=False))


def _sum_of_bits(values: np.ndarray) -> int:
    return int(values.ravel().view(f"u{min(values.itemsize, 4)}").sum(dtype=np.uint32))
