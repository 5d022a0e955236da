"""The shape of a decoder, read from a Hugging Face `config.json`."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpo.errors import InputError, require
from jaxpo.mesh import make_mesh, parse_mesh

_REWARD_MODEL = "LlamaForSequenceClassification"
# Settings that would change the logits, with the values that the decoder implements. Any other is refused.
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "rope_type": ("default",),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "auto_map": (),
}


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """Fields have their names in transformers."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False


def read_config(settings: Mapping[str, Any], name: str) -> DecoderConfig:
    family = settings.get("model_type")
    require(family == "llama", f"The model {name} has the unsupported model_type {family!r}; jaxpo supports 'llama'.")
    # transformers 4 has rope_theta and rope_scaling; transformers 5 has rope_parameters.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    merged = {**settings, **rope, "rope_type": rope.get("rope_type", rope.get("type"))}
    values = {key: value for key, value in merged.items() if value is not None}
    for key, supported in _FIXED_SETTINGS.items():
        if key in values and values[key] not in supported:
            where = " in its rope_scaling or rope_parameters" if key in ("rope_type", *rope) else ""
            raise InputError(f"The model {name} sets {key} = {values[key]!r}{where}, which jaxpo does not support.")
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        require(isinstance(values.get(key), int), f"The config.json of {name} has no whole number for {key}.")
    if is_reward_model(settings):
        outputs = len(values["id2label"]) if "id2label" in values else values.get("num_labels", 2)
        require(outputs == 1, f"The model {name} is a classifier with {outputs} labels; a reward model has 1.")
        values["tie_word_embeddings"] = True  # it has no matrix of its own for predicting tokens
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    return DecoderConfig(**{f.name: values[f.name] for f in dataclasses.fields(DecoderConfig) if f.name in values})


def is_reward_model(settings: Mapping[str, Any]) -> bool:
    return _REWARD_MODEL in (settings.get("architectures") or ())


def reward_model_settings(settings: Mapping[str, Any], stop_ids: Collection[int]) -> dict[str, Any]:
    """What to change in a `config.json` for transformers to score as jaxpo does."""
    # It scores at the last token that is not padding, which must be the stop token.
    pad = None if settings.get("pad_token_id") in stop_ids else settings.get("pad_token_id")
    return {"architectures": [_REWARD_MODEL], "id2label": {0: "score"}, "label2id": {"score": 0}, "pad_token_id": pad}


def tiny_settings(vocab_size: int) -> dict[str, Any]:
    """The `config.json` of `--model tiny`."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
    }


def mesh_for(config: DecoderConfig, spec: str | None) -> Mesh:
    """The mesh asked for, if it divides the model. By default every device, as many as possible along `fsdp`."""
    if spec is None:
        fsdp = math.gcd(jax.device_count(), config.hidden_size)
        return make_mesh({"data": jax.device_count() // fsdp, "fsdp": fsdp})
    sizes = parse_mesh(spec)
    heads, mlp, width = config.num_key_value_heads, config.intermediate_size, config.hidden_size
    splits = {
        "fsdp": (width, f"hidden size of {width}"),
        "tensor": (math.gcd(heads, mlp), f"{heads} key-value heads and MLP width of {mlp}"),
    }
    for axis, (size, what) in splits.items():
        fitting = ", ".join(str(n) for n in range(1, jax.device_count() + 1) if size % n == 0)
        message = f"--mesh {spec}: {axis}={sizes[axis]} does not divide the model's {what}. Sizes that do: {fitting}."
        require(size % sizes[axis] == 0, message)
    return make_mesh(sizes)
