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
from jaxpo.models.decoder import Architecture, Model, Params, join_params
from jaxpo.models.head import token_statistics
from jaxpo.rollout.layout import Layout, Prompts, plan_layout
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Formula, Term, Weights, evaluate_terms, reduction_weights, split_terms
from jaxpo.training.pairs import evaluate_pair_terms, needs

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# Without --micro-batch-size, a micro-batch holds about this many tokens per device.
_MICRO_BATCH_TOKENS = 8192
_SHORTEST_ALONE = 16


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


def model_names(architecture: Architecture) -> tuple[str, ...]:
    return ("logp", "entropy", "hidden", *["value"] * architecture.scalar_head)


def forward(architecture: Architecture, params: Params, blocks: Blocks, entropy: bool) -> dict[str, Array]:
    """`logp`, `hidden`, a head's `value` and, if asked, `entropy`, with a row for each place of each block."""
    decoder, (count, width, length) = architecture.bind(params), blocks.tokens.shape
    prompt, prompt_length, last = map(jnp.asarray, blocks.prompts)
    opening = jnp.broadcast_to(last[:, None, None], (count, width, 1))
    hidden = decoder(prompt, prompt_length, jnp.concatenate([opening, blocks.tokens[..., :-1]], axis=-1))
    flat = (array.reshape(count, width * length, *array.shape[3:]) for array in (hidden, *blocks[1:]))
    found = {name: a.reshape(-1, length) for name, a in token_statistics(decoder, *flat, entropy=entropy).items()}
    found["hidden"] = hidden.reshape(count * width, length, -1)
    return found | ({"value": decoder.scalar(found["hidden"])} if architecture.scalar_head else {})


@dataclasses.dataclass(frozen=True)
class LanguageLoss:
    """The train step's loss function for a decoder. Equal ones share a compilation."""

    architecture: Architecture
    formulas: tuple[Formula, ...]
    paired: bool

    def __call__(self, params: Params, micro: MicroBatch, given: Any) -> tuple[Array, dict[str, Array]]:
        """`given` holds the objective's numbers, and the weights that do not train."""
        numbers, frozen = given
        wants_entropy = any("entropy" in formula.inputs for formula in self.formulas)
        found = forward(self.architecture, join_params(frozen, params), micro.blocks, wants_entropy)
        columns, weights = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), (micro.columns, micro.weights))
        # Until the first update on a batch, the old policy is this one, and needs no pass of its own.
        inputs = {"old_logp": jax.lax.stop_gradient(found["logp"]), **columns, **found}
        evaluate = evaluate_pair_terms if self.paired else evaluate_terms
        loss, metrics = evaluate(self.formulas, numbers, inputs, weights)
        if "sampler_logp" in columns:
            gap = jnp.where(columns["mask"], jnp.abs(inputs["old_logp"] - columns["sampler_logp"]), 0)
            metrics["sampler_gap"] = (gap * weights.token).sum()
        return loss, metrics


def prepare_loss(
    architecture: Architecture,
    batch: Batch,
    terms: Sequence[Term],
    step: int,
    micro_batch_size: int | None,
    frozen: Params | None = None,
) -> tuple[LanguageLoss, MicroBatch, Any]:
    """The train step's loss function, its stacked micro-batches, and its other arrays."""
    formulas, numbers = split_terms(terms, step)
    needed = needs(terms) - {*model_names(architecture), "mask", "old_logp"}
    for name in sorted(needed):
        require(name in batch.columns, f"A loss asks for {name!r}, but no slot added that column to the batch.")
    columns = {name: values for name, values in batch.columns.items() if name in {*needed, "old_logp", "sampler_logp"}}
    layout, blocks = _pack(architecture, batch, micro_batch_size)
    rows = (columns | {"mask": batch.mask}, reduction_weights(terms, batch.mask, batch.group, batch.max_new_tokens))
    micro_batches = _place(architecture, MicroBatch(blocks, *jax.tree.map(layout.pack, rows)))
    return LanguageLoss(architecture, formulas, batch.paired), micro_batches, (numbers, frozen or {})


def evaluate_loss(model: Model, batch: Batch, terms: Sequence[Term], step: int, micro_batch_size: int | None) -> float:
    loss_function, micro_batches, numbers = prepare_loss(model.architecture, batch, terms, step, micro_batch_size)
    return float(_total_loss(loss_function, model.params, micro_batches, numbers))


def inspect_batch(
    model: Model, batch: Batch, names: Collection[str], micro_batch_size: int | None
) -> dict[str, Float[np.ndarray, "N T ..."]]:
    """Any of `logp`, `entropy`, `hidden` and `value`, from a pass without gradients."""
    known = model_names(model.architecture)
    require(set(names) <= set(known), f"This model gives {', '.join(known)}, not all of {', '.join(names)}.")
    layout, blocks = _pack(model.architecture, batch, micro_batch_size)
    found = _inspect(*model, _place(model.architecture, blocks), tuple(names))
    return {name: layout.unpack(np.asarray(a).reshape(*layout.rows.shape, *a.shape[2:])) for name, a in found.items()}


def inspect_pairs_alone(model: Model, batch: Batch, name: str) -> Float[np.ndarray, "N T"]:
    """`logp` or `value` of a paired batch, each pair in a shape that depends on that pair alone.

    Shapes change the last bits of a result, so only then is it the same in whatever batch the pair is drawn.
    """
    shards, width = batch_shards(model.architecture.mesh), batch.mask.shape[1]
    ends = width - batch.mask[:, ::-1].argmax(axis=1)
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for row in range(0, len(ends), 2):
        lengths = (len(batch.prompts[row]) - 1, int(ends[row : row + 2].max()))
        shape = tuple(1 << (max(length, _SHORTEST_ALONE) - 1).bit_length() for length in lengths)
        by_shape.setdefault(shape, []).append(row)

    pending = []
    for (prompt_size, length), firsts in by_shape.items():
        for start in range(0, len(firsts), shards):
            prompt, tokens = np.zeros((1, shards, prompt_size), np.int32), np.zeros((1, shards, 2, length), np.int32)
            prompt_length, last = np.zeros((2, 1, shards), np.int32)
            for block, row in enumerate(firsts[start : start + shards]):
                *head, last[0, block] = batch.prompts[row]
                prompt[0, block, : len(head)], prompt_length[0, block] = head, len(head)
                tokens[0, block, :, :width] = batch.tokens[row : row + 2, :length]
            settings: Any = (tokens, np.ones(tokens.shape, np.float32), np.zeros(tokens.shape, bool))
            blocks = _place(model.architecture, Blocks(Prompts(prompt, prompt_length, last), *settings))
            pending.append((firsts[start : start + shards], _inspect(*model, blocks, (name,))[name]))

    found = np.zeros(batch.mask.shape, np.float32)
    for firsts, values in pending:
        for row, sides in zip(firsts, np.asarray(values).reshape(shards, 2, -1), strict=False):
            found[row : row + 2, : sides.shape[1]] = sides[:, :width]
    return found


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
    shards = batch_shards(architecture.mesh)
    plan = functools.partial(plan_layout, batch.prompts, groups, length, shards, whole_groups=batch.paired)
    together = 2 if batch.paired else 1
    if micro_batch_size is None:
        whole = plan()
        per_sequence = length + whole.prompts.tokens.shape[-1] / whole.rows.shape[-1]
        micro_batch_size = max(int(_MICRO_BATCH_TOKENS / per_sequence / together), 1)
    layout = plan(most=micro_batch_size * together)
    packed: Any = (layout.pack(batch.tokens), layout.pack(batch.temperature, fill=1), layout.pack(batch.stop_banned))
    return layout, Blocks(layout.prompts, *packed)


def _place(architecture: Architecture, micro_batches: Any) -> Any:
    shardings = jax.tree.map(lambda a: sharding_for(architecture.mesh, a.shape, [None, "batch"]), micro_batches)
    return jax.device_put(micro_batches, shardings)
