"""Read and write decoder weights as safetensors, under their names in transformers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxpo.errors import InputError, require
from jaxpo.models.decoder import Params
from jaxpo.models.lora import TARGETS
from jaxpo.models.pieces import Pieces, is_stacked, stream_of

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Those with {} are stacked over the layers.
_LAYER = "model.layers.{}."
_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "scalar_head": "score.weight",
    "final_norm": "model.norm.weight",
    "attention_norm": _LAYER + "input_layernorm.weight",
    "mlp_norm": _LAYER + "post_attention_layernorm.weight",
    "query_norm": _LAYER + "self_attn.q_norm.weight",
    "key_norm": _LAYER + "self_attn.k_norm.weight",
    **{name: f"{_LAYER}{module}.weight" for name, module in TARGETS.items()},
    **{f"{name}_bias": f"{_LAYER}{module}.bias" for name, module in TARGETS.items()},
}
# Gemma gives Llama's name for the MLP's norm to another one.
_WITH_RESULT_NORMS = {
    "attention_result_norm": _NAMES["mlp_norm"],
    "mlp_norm": _LAYER + "pre_feedforward_layernorm.weight",
    "mlp_result_norm": _LAYER + "post_feedforward_layernorm.weight",
}
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def _names(params: Params) -> dict[str, str]:
    return _NAMES | (_WITH_RESULT_NORMS if "mlp_result_norm" in params["layers"] else {})


def _as_text_only(name: str) -> str:
    """A tensor's name in a model without a vision tower, from either of its spellings in a model with one."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def indexed_files(folder: Path) -> list[str]:
    try:
        return sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / INDEX_FILE} is not a safetensors index: {error!r}") from error


def weight_files(folder: Path) -> list[Path]:
    is_sharded = not (folder / SINGLE_FILE).exists() and (folder / INDEX_FILE).exists()
    names = indexed_files(folder) if is_sharded else [SINGLE_FILE]
    for name in names:
        require((folder / name).is_file(), f"{folder} has no {name}. Weights are read from safetensors files only.")
    return [folder / name for name in names]


class _Tensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Opened each time, because the pages that were read stay in memory for as long as the file is mapped.
        with safe_open(self.path, framework="numpy") as file:
            return file.get_tensor(self.name)


def read_weights(folder: Path, abstract: Params) -> Params:
    """The `Pieces` of each weight of `abstract`, in the files' own type."""
    tensors = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if not _VISION.match(name):
                        part = file.get_slice(name)
                        tensors[_as_text_only(name)] = _Tensor(path, name, tuple(part.get_shape()), part.get_dtype())
        except SafetensorError as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error
    _check_tensors(folder, tensors, abstract)

    def stream(name: str, leaf: jax.ShapeDtypeStruct) -> Iterator[np.ndarray]:
        for layer in range(leaf.shape[0] if "{}" in name else 1):
            yield tensors[name.format(layer)].read()

    return jax.tree.map_with_path(lambda path, leaf: Pieces(stream(_names(abstract)[path[-1].key], leaf)), abstract)


def _check_tensors(folder: Path, tensors: dict[str, _Tensor], abstract: Params) -> None:
    expected: dict[str, tuple[int, ...]] = {}
    for path, leaf in jax.tree.leaves_with_path(abstract):
        name = _names(abstract)[path[-1].key]
        stacked = "{}" in name
        expected |= {name.format(i): leaf.shape[1:] for i in range(leaf.shape[0])} if stacked else {name: leaf.shape}
    for name, shape in expected.items():
        require(name in tensors, f"The weights in {folder} lack {name}, which its config.json calls for.")
        found, dtype = tensors[name].shape, tensors[name].dtype
        require(found == shape, f"{name} in {folder} has shape {found}, but its config.json calls for {shape}.")
        require(dtype in ("F64", "F32", "F16", "BF16"), f"{name} in {folder} has the unsupported dtype {dtype}.")
    for name in sorted(tensors.keys() - expected.keys()):
        # Some files repeat the tied head, or store rotary frequencies that follow from the config. An
        # adapter brings its own scalar head.
        is_head = name == _NAMES["unembedding"]
        repeated = is_head and np.array_equal(tensors[name].read(), tensors[_NAMES["embedding"]].read())
        unused = f"The weights in {folder} hold {name}, for which its config.json has no place."
        require(repeated or name.endswith("rotary_emb.inv_freq") or name == _NAMES["scalar_head"], unused)


def write_weights(folder: Path, params: Params, dtype: str, max_file_bytes: int = 2 * 10**9) -> None:
    """Write arrays or `Pieces` as one file, or several and an index, holding one file's tensors at a time."""
    parts: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / f"part-{len(parts)}", metadata={"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in _named_tensors(params, dtype):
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


def _named_tensors(params: Params, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    for path, weight in jax.tree.leaves_with_path(params):
        for layer, piece in enumerate(stream_of(weight, is_stacked(path))):
            yield _names(params)[path[-1].key].format(layer), np.asarray(piece, jnp.dtype(dtype))
