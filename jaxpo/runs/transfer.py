"""How a checkpoint's arrays pass between the devices and the disk, without the host holding all of them.

Left to itself, Orbax copies a whole tree to the host before it writes, and reads up to 96 GB ahead.
"""

import functools
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint._src.metadata import array_metadata_store
from orbax.checkpoint._src.serialization import types

_CHUNK_BYTES = 2**27


class _InBatches(types.DefaultSerializationStatusCallback):
    """Orbax limits the copies from the devices only of arrays that may wait, and warns unless one of them may not."""

    def __init__(self, first: str | None) -> None:
        self._first = first

    def key_priority(self, path: Any) -> Any:
        is_first = path[0].key == self._first
        return types.TransferPriority.SYNCHRONOUS if is_first else types.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _is_news(record: logging.LogRecord) -> bool:
    return not any(text in str(record.msg) for text in ("_SignalingThread.run() raised", "Handler Commit operations"))


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    frames = traceback.format_tb(record.exc_info[2]) if record.exc_info else []
    return not any("/orbax/" in text for text in (str(record.msg), *frames))


@functools.cache
def silence_tracebacks() -> None:
    """When a write fails, each of Orbax's threads prints the error that the caller is given anyway.

    It also abandons the writes beside that one. asyncio then reports their errors, and TensorStore its loop.
    """
    logging.getLogger("absl").addFilter(_is_news)
    logging.getLogger("asyncio").addFilter(_is_not_from_orbax)
    usual = sys.unraisablehook

    def hook(raised: Any) -> None:
        if raised.object is not None or str(raised.exc_value) != "Event loop is closed":
            usual(raised)

    sys.unraisablehook = hook


def handler(arrays: Mapping[str, Any]) -> Any:
    """For these arrays, or their shapes. Orbax refuses one that reaches a limit, so each is above the largest."""
    sizes = {name: array.size * array.dtype.itemsize for name, array in arrays.items()}
    gigabytes = max(sizes.values()) // 10**9 + 1
    on_devices = [name for name, array in arrays.items() if isinstance(array, jax.Array)]
    order = _InBatches(min(on_devices, key=sizes.__getitem__, default=None))
    of_devices = ocp.type_handlers.ArrayHandler(array_metadata_store=array_metadata_store.Store(), callback=order)
    handlers = (jax.Array, of_devices), (np.ndarray, ocp.type_handlers.NumpyHandler())
    return ocp.PyTreeCheckpointHandler(
        use_compression=False,  # weights barely compress
        save_concurrent_gb=gigabytes,
        save_device_host_concurrent_gb=gigabytes,
        restore_concurrent_gb=gigabytes,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(*handlers),
    )


def save_arguments(arrays: dict[str, Any]) -> Any:
    """A large array is stored in chunks, each within one layer, because a chunk can only be read whole."""

    def of_array(array: Any) -> Any:
        if array.nbytes <= _CHUNK_BYTES:
            return ocp.SaveArgs()
        return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if array.ndim == 3 else ())

    return ocp.args.PyTreeSave(arrays, save_args={name: of_array(array) for name, array in arrays.items()})


def read_pieces(item: Any, name: str, is_stacked: bool) -> Iterator[np.ndarray]:
    """An array in the folder of one of a checkpoint's trees: a layer at a time if it is stacked, or else whole."""
    base = f"{item}/" if str(item).startswith("gs://") else {"driver": "file", "path": f"{item}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
    # Otherwise a chunk that is gone would be read as zeros.
    stored: Any = tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()
    if not is_stacked:
        yield stored.read().result()
        return
    depth, together = stored.shape[0], stored.chunk_layout.read_chunk.shape[0]
    for start in range(0, depth, together):
        yield from stored[start : min(start + together, depth)].read().result()
