"""The settings of the one decoder, and the meshes that divide it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpo.devices.mesh import make_mesh, parse_mesh
from jaxpo.errors import require
from jaxpo.models.rotary import Rotary


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The first ten fields have their names in transformers. The defaults of the rest give Llama.

    Attributes:
        activation: `silu`, or `gelu` in its tanh form.
        biased: The matrices that have a bias.
        window: In `sliding_layers` a position sees this many, itself included, and turns by `sliding_rotary` if set.
        head_norms: Whether each head's query and key are normalised.
        result_norms: Whether the results of attention and of the MLP are, before they join the residual stream.
        norm_offset: Added to every norm's stored scale.
        query_scale: By default one over the root of `head_dim`.
        attention_cap: Scores pass through `cap * tanh(x / cap)`, as logits do with `logit_cap`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    activation: str = "silu"
    biased: tuple[str, ...] = ()
    rotary: Rotary = dataclasses.field(default_factory=Rotary)
    window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    sliding_rotary: Rotary | None = None
    head_norms: bool = False
    result_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    query_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None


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


def mesh_for(config: DecoderConfig, spec: str | None, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh asked for, if it divides the model. By default every device, as many as possible along `fsdp`."""
    devices = devices or jax.devices()
    if spec is None:
        return make_mesh(meshes_for(config, len(devices))[0], devices)
    sizes = parse_mesh(spec, jax.device_count() - len(devices))
    require_divides(config, spec, sizes, len(devices))
    return make_mesh(sizes, devices)


def meshes_for(config: DecoderConfig, devices: int) -> list[dict[str, int]]:
    """For each size of `tensor` that divides the model, from 1 up, the mesh of all the devices with the most `fsdp`."""
    meshes = []
    for tensor in _divisors(math.gcd(config.num_key_value_heads, config.intermediate_size, devices), devices):
        fsdp = math.gcd(devices // tensor, config.hidden_size)
        meshes.append({"data": devices // tensor // fsdp, "fsdp": fsdp, "tensor": tensor})
    return meshes


def require_divides(config: DecoderConfig, spec: str, sizes: Mapping[str, int], devices: int) -> None:
    heads, mlp, width = config.num_key_value_heads, config.intermediate_size, config.hidden_size
    splits = {
        "fsdp": (width, f"hidden size of {width}"),
        "tensor": (math.gcd(heads, mlp), f"{heads} key-value heads and MLP width of {mlp}"),
    }
    whole = (
        ",".join(f"{k}={n}" for k, n in mesh.items() if n > 1 or k == "fsdp") for mesh in meshes_for(config, devices)
    )
    meshes = f"For all {devices} devices, use {' or '.join(whole)}."
    for axis, (size, what) in splits.items():
        fitting = ", ".join(map(str, _divisors(size, devices)))
        message = f"--mesh {spec}: {axis}={sizes[axis]} does not divide the model's {what}. Sizes that do: {fitting}."
        require(size % sizes[axis] == 0, f"{message} {meshes}")


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, most + 1) if number % n == 0]
