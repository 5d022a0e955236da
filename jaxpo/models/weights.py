"""Read and write decoder weights as safetensors, under their names in transformers."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxpo.errors import InputError, require
from jaxpo.models.architecture import Params
from jaxpo.models.config import DecoderConfig
from jaxpo.models.hub import INDEX_FILE, SINGLE_FILE, weight_files
from jaxpo.models.layouts import layout_of, usual_name
from jaxpo.models.peft import Change
from jaxpo.models.pieces import Pieces, is_stacked, stream_of


class _Tensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    change: Change | None = None

    def read(self) -> np.ndarray:
        # Opened each time, because the pages that were read stay in memory for as long as the file is mapped.
        with safe_open(self.path, framework="numpy") as file:
            tensor = file.get_tensor(self.name)
        return tensor if self.change is None else self.change.applied(tensor)


class _Place(NamedTuple):
    """Where a weight lies in the files.

    Attributes:
        tensors: For each layer, or for the whole weight, its tensor's name or those of its experts.
        sharing: The weights that lie together in each of those, in their order.
        groups: In how many turns those take their rows.
    """

    tensors: list[list[str]]
    sharing: list[str]
    groups: int
    transposed: bool


def _place(path: jax.tree_util.KeyPath, config: DecoderConfig) -> _Place:
    layout, weight, stacked = layout_of(config), path[-1].key, is_stacked(path)
    name, sharing = layout.tensor(weight, stacked), layout.sharing(weight)
    experts = range(config.experts.count if config.experts and "{expert}" in name else 1)
    tensors = [
        [name.format(depth, expert=one) for one in experts] for depth in (config.depths_of(weight) if stacked else [0])
    ]
    groups = config.num_attention_heads if layout.by_head and len(sharing) > 1 else 1
    return _Place(tensors, sharing, groups, layout.transposed and weight in config.matrices)


def read_weights(folder: Path, abstract: Params, config: DecoderConfig, changes: Mapping[str, Change] = {}) -> Params:
    """The `Pieces` of each weight of `abstract`, in the files' own type unless an adapter `changes` them."""
    tensors = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="numpy") as file:
                for stored in file.keys():  # noqa: SIM118
                    if (name := usual_name(stored, config)) is not None:
                        part = file.get_slice(stored)
                        tensors[name] = _Tensor(path, stored, tuple(part.get_shape()), part.get_dtype())
        except SafetensorError as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error
    tensors |= _changed(folder, tensors, changes)
    _check_tensors(folder, tensors, abstract, config)

    def stream(path: jax.tree_util.KeyPath) -> Iterator[np.ndarray]:
        place, weight = _place(path, config), path[-1].key
        for names in place.tensors:
            found = (
                np.stack([tensors[name].read() for name in names])
                if weight.startswith("expert_")
                else tensors[names[0]].read()
            )
            found = found.T if place.transposed else found
            if len(place.sharing) > 1:
                ends = np.cumsum([abstract["layers"][name].shape[1] // place.groups for name in place.sharing])
                by_group = found.reshape(place.groups, -1, *found.shape[1:])
                found = np.split(by_group, ends, axis=1)[place.sharing.index(weight)].reshape(-1, *found.shape[1:])
            yield found

    return jax.tree.map_with_path(lambda path, _: Pieces(stream(path)), abstract)


def _changed(folder: Path, tensors: Mapping[str, _Tensor], changes: Mapping[str, Change]) -> dict[str, _Tensor]:
    changed = {}
    for name, change in changes.items():
        # A head that is new, or that the base ties to its embedding, has no tensor of its own there.
        is_head = name in ("score.weight", "lm_head.weight") and change.whole is not None
        require(name in tensors or is_head, f"The adapter changes {name}, which the weights in {folder} lack.")
        tensor = tensors.get(name) or min(tensors.values(), key=lambda own: np.prod(own.shape))
        shape = tensor.shape if change.whole is None else change.whole.shape
        if change.left is not None and change.right is not None:
            added = len(change.left), change.right.shape[1]
            require(added == shape, f"The adapter adds {added} to {name} in {folder}, whose shape is {shape}.")
        changed[name] = tensor._replace(shape=shape, change=change)
    return changed


def _check_tensors(folder: Path, tensors: dict[str, _Tensor], abstract: Params, config: DecoderConfig) -> None:
    expected: dict[str, tuple[int, ...]] = {}
    for path, leaf in jax.tree.leaves_with_path(abstract):
        place, shape = _place(path, config), leaf.shape
        if is_stacked(path):
            shape = shape[2:] if path[-1].key.startswith("expert_") else shape[1:]
        if len(place.sharing) > 1:
            shape = (sum(abstract["layers"][name].shape[1] for name in place.sharing), *shape[1:])
        expected |= {name: shape[::-1] if place.transposed else shape for names in place.tensors for name in names}
    for name, shape in expected.items():
        require(name in tensors, f"The weights in {folder} lack {name}, which its config.json calls for.")
        found, dtype = tensors[name].shape, tensors[name].dtype
        require(found == shape, f"{name} in {folder} has shape {found}, but its config.json calls for {shape}.")
        require(dtype in ("F64", "F32", "F16", "BF16"), f"{name} in {folder} has the unsupported dtype {dtype}.")
    head, embedding, scores = (
        layout_of(config).tensor(name, False) for name in ("unembedding", "embedding", "scalar_head")
    )
    for name in sorted(tensors.keys() - expected.keys() - {scores}):  # a LoRA run brings its own scalar head
        is_repeated = name == head and np.array_equal(tensors[head].read(), tensors[embedding].read())
        require(is_repeated, f"The weights in {folder} hold {name}, for which its config.json has no place.")


def write_weights(
    folder: Path, params: Params, config: DecoderConfig, dtype: str, max_file_bytes: int = 2 * 10**9
) -> None:
    """Write arrays or `Pieces` as one file, or several and an index, holding one file's tensors at a time."""
    parts: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / f"part-{len(parts)}", metadata={"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in _named_tensors(params, config, dtype):
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > max_file_bytes:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()

    locations: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = SINGLE_FILE if len(parts) == 1 else f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        (folder / f"part-{number}").rename(folder / file)
        locations |= dict.fromkeys(names, file)
    if len(parts) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": locations}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _named_tensors(params: Params, config: DecoderConfig, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """It reads one weight after another, as every host must. So those that share a tensor wait for the last of them."""
    waiting: dict[str, dict[str, np.ndarray]] = {}
    for path, weight in jax.tree.leaves_with_path(params):
        place = _place(path, config)
        for names, piece in zip(place.tensors, stream_of(weight, is_stacked(path)), strict=True):
            tensor = np.asarray(piece, jnp.dtype(dtype))
            if len(place.sharing) > 1:
                parts = waiting.setdefault(names[0], {})
                parts[path[-1].key] = tensor.reshape(place.groups, -1, *tensor.shape[1:])
                if len(parts) < len(place.sharing):
                    continue
                tensor = np.concatenate([parts.pop(name) for name in place.sharing], 1).reshape(-1, *tensor.shape[1:])
            each = tensor if path[-1].key.startswith("expert_") else [tensor.T if place.transposed else tensor]
            yield from ((name, np.array(own, order="C", copy=None)) for name, own in zip(names, each, strict=True))
