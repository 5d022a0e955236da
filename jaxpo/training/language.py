"""A language model on a batch: pack rows into blocks, run the decoder, and hand the losses plain `[N, T]` arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.errors import require
from jaxpo.mesh import batch_shards, sharding_for
from jaxpo.models.decoder import Architecture, Model, Params
from jaxpo.models.head import token_statistics
from jaxpo.rollout.layout import Layout, Prompts, plan_layout
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Formula, Term, Weights, evaluate_terms, reduction_weights, split_terms

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# Without --micro-batch-size, a micro-batch holds about this many tokens per device.
_MICRO_BATCH_TOKENS = 8192
_FROM_MODEL = ("logp", "entropy", "hidden")


class Blocks(NamedTuple):
    """What the model reads of one micro-batch."""

    prompts: Prompts
    tokens: Int[Array, "B G T"]
    temperature: Float[Array, "B G T"]
    stop_banned: Bool[Array, "B G T"]


class MicroBatch(NamedTuple):
    blocks: Blocks
    columns: dict[str, Array]
    weights: Weights


def forward(architecture: Architecture, params: Params, blocks: Blocks, entropy: bool) -> dict[str, Array]:
    """`logp`, `hidden` and, if asked, `entropy`, with a row for each place of each block."""
    decoder, (count, width, length) = architecture.bind(params), blocks.tokens.shape
    prompt, prompt_length, last = map(jnp.asarray, blocks.prompts)
    opening = jnp.broadcast_to(last[:, None, None], (count, width, 1))
    hidden = decoder(prompt, prompt_length, jnp.concatenate([opening, blocks.tokens[..., :-1]], axis=-1))
    flat = (array.reshape(count, width * length, *array.shape[3:]) for array in (hidden, *blocks[1:]))
    found = {name: a.reshape(-1, length) for name, a in token_statistics(decoder, *flat, entropy=entropy).items()}
    return found | {"hidden": hidden.reshape(count * width, length, -1)}


@dataclasses.dataclass(frozen=True)
class LanguageLoss:
    """The train step's loss function for a decoder. Equal ones share a compilation."""

    architecture: Architecture
    formulas: tuple[Formula, ...]

    def __call__(self, params: Params, micro: MicroBatch, numbers: Any) -> tuple[Array, dict[str, Array]]:
        wants_entropy = any("entropy" in formula.inputs for formula in self.formulas)
        found = forward(self.architecture, params, micro.blocks, wants_entropy)
        columns, weights = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), (micro.columns, micro.weights))
        # Until the first update on a batch, the old policy is this one, and needs no pass of its own.
        inputs = {"old_logp": jax.lax.stop_gradient(found["logp"]), **columns, **found}
        loss, metrics = evaluate_terms(self.formulas, numbers, inputs, weights)
        if "sampler_logp" in columns:
            gap = jnp.where(columns["mask"], jnp.abs(inputs["old_logp"] - columns["sampler_logp"]), 0)
            metrics["sampler_gap"] = (gap * weights.token).sum()
        return loss, metrics


def prepare_loss(
    architecture: Architecture, batch: Batch, terms: Sequence[Term], step: int, micro_batch_size: int | None
) -> tuple[LanguageLoss, MicroBatch, dict[str, Any]]:
    """The train step's loss function, its stacked micro-batches, and its traced numbers."""
    formulas, numbers = split_terms(terms, step)
    needed = {name for formula in formulas for name in formula.inputs} - {*_FROM_MODEL, "mask", "old_logp"}
    for name in sorted(needed):
        require(name in batch.columns, f"A loss asks for {name!r}, but no slot added that column to the batch.")
    columns = {name: values for name, values in batch.columns.items() if name in {*needed, "old_logp", "sampler_logp"}}
    layout, blocks = _pack(architecture, batch, micro_batch_size)
    rows = (columns | {"mask": batch.mask}, reduction_weights(terms, batch.mask, batch.group))
    micro_batches = _place(architecture, MicroBatch(blocks, *jax.tree.map(layout.pack, rows)))
    return LanguageLoss(architecture, formulas), micro_batches, numbers


def evaluate_loss(model: Model, batch: Batch, terms: Sequence[Term], step: int, micro_batch_size: int | None) -> float:
    loss_function, micro_batches, numbers = prepare_loss(model.architecture, batch, terms, step, micro_batch_size)
    return float(_total_loss(loss_function, model.params, micro_batches, numbers))


def inspect_batch(
    model: Model, batch: Batch, names: Collection[str], micro_batch_size: int | None
) -> dict[str, Float[np.ndarray, "N T ..."]]:
    """Any of `logp`, `entropy` and `hidden`, from a pass without gradients."""
    require(set(names) <= set(_FROM_MODEL), f"A model gives {', '.join(_FROM_MODEL)}, not all of {', '.join(names)}.")
    layout, blocks = _pack(model.architecture, batch, micro_batch_size)
    found = _inspect(*model, _place(model.architecture, blocks), tuple(names))
    return {name: layout.unpack(np.asarray(a).reshape(*layout.rows.shape, *a.shape[2:])) for name, a in found.items()}


@functools.partial(jax.jit, static_argnums=0)
def _total_loss(loss_function: LanguageLoss, params: Params, micro_batches: MicroBatch, numbers: Any) -> Array:
    return jax.lax.map(lambda micro: loss_function(params, micro, numbers)[0], micro_batches).sum()


@functools.partial(jax.jit, static_argnames=("architecture", "names"))
def _inspect(architecture: Architecture, params: Params, blocks: Blocks, names: tuple[str, ...]) -> dict[str, Array]:
    def chosen(micro: Blocks) -> dict[str, Array]:
        found = forward(architecture, params, micro, "entropy" in names)
        return {name: found[name] for name in names}

    return jax.lax.map(chosen, blocks)


def _pack(architecture: Architecture, batch: Batch, micro_batch_size: int | None) -> tuple[Layout, Blocks]:
    length, groups = batch.tokens.shape[1], batch.group.tolist()
    plan = functools.partial(plan_layout, batch.prompts, groups, length, batch_shards(architecture.mesh))
    if micro_batch_size is None:
        whole = plan()
        per_sequence = length + whole.prompts.tokens.shape[-1] / whole.rows.shape[-1]
        micro_batch_size = max(int(_MICRO_BATCH_TOKENS / per_sequence), 1)
    layout = plan(most=micro_batch_size)
    packed: Any = (layout.pack(batch.tokens), layout.pack(batch.temperature, fill=1), layout.pack(batch.stop_banned))
    return layout, Blocks(layout.prompts, *packed)


def _place(architecture: Architecture, micro_batches: Any) -> Any:
    shardings = jax.tree.map(lambda a: sharding_for(architecture.mesh, a.shape, [None, "batch"]), micro_batches)
    return jax.device_put(micro_batches, shardings)
