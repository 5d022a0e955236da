"""The settings of the one decoder, and the meshes that divide it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxpo.devices.mesh import make_mesh, parse_mesh
from jaxpo.errors import require
from jaxpo.models.rotary import Rotary

_OF_ATTENTION = ("query", "key", "value", "output")


class Experts(NamedTuple):
    count: int  # type: ignore[assignment]
    active: int  # for each token
    normalized: bool  # whether their shares add up to 1


class DeltaRule(NamedTuple):
    """Of every `period` layers, only the last has attention. The others have this."""

    period: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The first ten fields have their names in transformers. The defaults of the rest give Llama.

    Attributes:
        activation: `silu`, `gelu` in its tanh form, or `exact_gelu`.
        gated: Whether the MLP has a gate.
        rotary: None if each position has a learned embedding instead. `unrotated_layers` have neither.
        layer_norms: Whether a norm subtracts the mean, and has a bias.
        input_norms: Whether the inputs of attention and of the MLP are normalised.
        parallel: Whether the MLP reads the layer's input, and not attention's result.
        output_gate: Whether each head's query comes with a gate for its result.
        experts: If there are any, `intermediate_size` is the width of each.
        layout: Whose names its files have.
        own: A user's function that builds the model in the decoder's place, and the vocabulary that it is given.
        biased: The matrices that have a bias.
        window: In `sliding_layers` a position sees this many, itself included, and turns by `sliding_rotary` if set.
        head_norms: Whether each head's query and key are normalised, or with `joint_norms`, all heads' together.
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
    rotary: Rotary | None = dataclasses.field(default_factory=Rotary)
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
    gated: bool = True
    unrotated_layers: tuple[int, ...] = ()
    layer_norms: bool = False
    input_norms: bool = True
    joint_norms: bool = False
    parallel: bool = False
    output_gate: bool = False
    experts: Experts | None = None
    delta_rule: DeltaRule | None = None
    layout: str = "llama"
    own: tuple[Callable[..., Any], int] | None = None

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """The shape `[outputs, inputs]` of each large matrix in a layer that has it, in the order of their use."""
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        width, mlp = self.hidden_size, self.intermediate_size
        found: dict[str, tuple[int, ...]] = {"query": ((2 if self.output_gate else 1) * queries, width)}
        found |= {"key": (keys, width), "value": (keys, width), "output": (width, queries)}
        if (rule := self.delta_rule) is not None:
            values = rule.value_heads * rule.value_dim
            found |= {
                "delta_input": (rule.channels, width),
                "delta_gate": (values, width),
                "delta_output": (width, values),
            }
        of_mlp = ({"gate": (mlp, width)} if self.gated else {}) | {"up": (mlp, width), "down": (width, mlp)}
        if self.experts is None:
            return found | of_mlp
        return found | {f"expert_{name}": (self.experts.count, *shape) for name, shape in of_mlp.items()}

    @property
    def period(self) -> int:
        """After how many layers their kinds repeat."""
        return 1 if self.delta_rule is None else self.delta_rule.period

    @property
    def is_plain(self) -> bool:
        """Whether it is the decoder, with attention and one MLP in every layer."""
        return self.own is None and self.experts is None and self.delta_rule is None

    def is_recurrent(self, depth: int) -> bool:
        return (depth + 1) % self.period != 0

    def depths_of(self, weight: str) -> list[int]:
        """The layers that have this weight, which are those in its stack."""
        depths = range(self.num_hidden_layers)
        if weight.startswith("delta_"):
            return [depth for depth in depths if self.is_recurrent(depth)]
        return [depth for depth in depths if not (weight.startswith(_OF_ATTENTION) and self.is_recurrent(depth))]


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
