"""Low-rank adapters (arXiv 2106.09685): a matrix W acts as `W + scale * B A`, and only A and B train."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxpo.models.pieces import Pieces, stream_of

# The matrices that can take an adapter, and their modules in transformers.
TARGETS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


@dataclasses.dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = tuple(TARGETS)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def factor_names(target: str) -> tuple[str, str]:
    """The names, among the layers' weights, of A `[L rank in]` and B `[L out rank]`."""
    return f"{target}_lora_a", f"{target}_lora_b"


def is_factor(name: str) -> bool:
    return "_lora_" in name


def new_factors(lora: Lora, layers: Mapping[str, Any], key: jax.Array) -> dict[str, jax.Array]:
    """Factors for matrices of these shapes. A is drawn as PEFT draws it, and B is 0, so the model starts unchanged."""
    factors = {}
    for target in lora.targets:
        (a, b), (depth, outputs, inputs) = factor_names(target), layers[target].shape
        own_key, bound = jax.random.fold_in(key, list(TARGETS).index(target)), inputs**-0.5
        factors[a] = jax.random.uniform(own_key, (depth, lora.rank, inputs), jnp.float32, -bound, bound)
        factors[b] = jnp.zeros((depth, outputs, lora.rank), jnp.float32)
    return factors


def merge(lora: Lora, base: Mapping[str, Any], factors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The layers' weights with each adapter added into its matrix, a layer at a time as they are read."""

    def adapted(target: str) -> Iterator[np.ndarray]:
        for matrix, a, b in zip(
            stream_of(base[target], True), *(factors[name] for name in factor_names(target)), strict=True
        ):
            yield np.asarray(matrix, np.float32) + np.float32(lora.scale) * (b @ a)

    return {**base, **{target: Pieces(adapted(target)) for target in lora.targets}}


def write_adapter(
    folder: Path, lora: Lora, trained: Mapping[str, Any], base: str, revision: str | None, dtype: str, scores: bool
) -> None:
    """Write the files that PEFT opens. If `scores`, the model is a reward model, and its head goes with them."""
    tensors = {"base_model.model.score.weight": trained["scalar_head"]} if scores else {}
    for target in lora.targets:
        for letter, name in zip("AB", factor_names(target), strict=True):
            for depth, factor in enumerate(np.asarray(trained["layers"][name])):
                tensors[f"base_model.model.model.layers.{depth}.{TARGETS[target]}.lora_{letter}.weight"] = factor
    tensors = {name: np.asarray(tensor, jnp.dtype(dtype)) for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scores else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": [TARGETS[target].partition(".")[2] for target in lora.targets],
        "modules_to_save": ["score"] if scores else None,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
