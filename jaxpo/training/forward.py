"""A language model on a batch: pack it, run the decoder, and hand the losses plain `[N, T]` arrays."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.devices import hosts, meter
from jaxpo.devices.compiler import Program
from jaxpo.devices.mesh import batch_shards, constrain, put_on_mesh
from jaxpo.errors import require
from jaxpo.models import attention, cost
from jaxpo.models.architecture import Architecture, Model, Params, join_params
from jaxpo.models.head import token_statistics
from jaxpo.models.recording import Replay
from jaxpo.rollout.generate import Recording
from jaxpo.rollout.layout import padded_length
from jaxpo.training import copies, memory, reuse, vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import StaticTerm, Term, Weights, evaluate_terms, reduction_weights, split_terms
from jaxpo.training.packing import PackedRows, Packing, pack, real_lengths, write_packs
from jaxpo.training.pairs import evaluate_pair_terms, inputs_needed
from jaxpo.training.step import Stack

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float, Int

_SHORTEST_ALONE = 32


class MicroBatch(NamedTuple):
    """Columns and weights are packed too: `[B S]` by target, or `[B N]` by line."""

    packed: PackedRows
    line: Int[Array, "B S"]
    column: Int[Array, "B S"]
    of_tokens: tuple[dict[str, Array], dict[str, Array], Array]  # columns, each term's weights, the token mean's
    of_rows: tuple[dict[str, Array], Array]  # columns, the weights of a mean over sequences
    recorded: reuse.Recorded | None = None
    shown: Int[Array, "B N"] | None = None


class Given(NamedTuple):
    """A loss function's arrays, besides the weights that train and the micro-batch."""

    hyperparameters: Any
    frozen: Params | None = None  # the policy's weights that do not train
    others: tuple[Params, ...] = ()  # of the reference and the teacher, if the loss asks for their states
    products: Array | None = None  # that the sampler recorded


def model_names(architecture: Architecture) -> tuple[str, ...]:
    return ("logp", "entropy", "hidden", "value") if architecture.scalar_head else ("logp", "entropy", "hidden")


def forward(
    architecture: Architecture,
    params: Params,
    packed: PackedRows,
    names: Collection[str],
    longest: int | None,
    replay: Replay | None = None,
    known_logp: Float[ArrayLike, "B S"] | None = None,
) -> dict[str, Array]:
    """Those of `model_names` that are among `names`, for each target. `longest` is the bound that attention takes."""
    decoder = architecture.bind(params)

    def at_targets(states: Float[Array, "S D"], source: Int[ArrayLike, " S"], count: Int[ArrayLike, ""]) -> Array:
        # No state is read twice, not even by padding, so the gradient's scatter has nothing to sum.
        index = jnp.arange(len(states))
        source = jnp.where(index < count, source, len(states) + index)
        return states.at[source].get(mode="fill", fill_value=0, unique_indices=True)

    states = decoder(jnp.asarray(packed.tokens), packed.spans, longest, replay)
    hidden = jax.vmap(at_targets)(states, packed.source, packed.targets.count)
    found = {"hidden": (hidden := constrain(hidden, architecture.mesh, "batch"))}
    if "logp" in names or "entropy" in names:
        found |= token_statistics(decoder, hidden, packed.targets, entropy="entropy" in names, known_logp=known_logp)
    if architecture.scalar_head:
        found["value"] = decoder.scalar(hidden)
    return {name: values for name, values in found.items() if name in names}


@dataclasses.dataclass(frozen=True)
class LanguageLoss:
    """The train step's loss function for a decoder. Equal ones share a compilation."""

    architecture: Architecture
    terms: tuple[StaticTerm, ...]
    paired: bool
    names: frozenset[str]  # what the model is asked for
    width: int
    longest: int | None
    others: tuple[tuple[str, Architecture], ...] = ()  # by the prefix of their inputs

    def __call__(self, params: Params, micro: MicroBatch, given: Given) -> tuple[Array, dict[str, Array]]:
        hyperparameters, lines = given.hyperparameters, micro.of_rows[1].shape[1]

        def as_rows(values: Array) -> Array:
            def spread(values: Array, line: Array, column: Array) -> Array:
                empty = jnp.zeros_like(values, shape=(lines, self.width, *values.shape[1:]))
                return empty.at[line, column].set(values, mode="drop", unique_indices=True)

            by_line = jax.vmap(spread)(values, micro.line, micro.column)
            if micro.shown is not None:
                by_line = jax.vmap(operator.getitem)(by_line, micro.shown)
            return by_line.reshape(-1, self.width, *values.shape[2:])

        replay = known_logp = None
        if micro.recorded is not None and given.products is not None:
            replay, known_logp = Replay(given.products, jnp.asarray(micro.recorded.place)), micro.recorded.logp
        weights = join_params(given.frozen or {}, params)
        found = forward(self.architecture, weights, micro.packed, self.names, self.longest, replay, known_logp)
        models = {"": Model(self.architecture, weights)}
        for (prefix, other), own in zip(self.others, given.others, strict=True):
            models[prefix] = Model(other, jax.lax.stop_gradient(own))
            longest = attention.sequence_bound(other.kernel, self.longest or micro.line.shape[1])
            found[f"{prefix}hidden"] = forward(*models[prefix], micro.packed, ["hidden"], longest)["hidden"]
        found["token_ids"] = jnp.asarray(micro.packed.targets.token)
        results = jax.tree.map(as_rows, self._over_vocabulary(models, found, micro, hyperparameters))
        found, (columns, term_weights, token_weights) = jax.tree.map(as_rows, (found, micro.of_tokens))
        row_columns, sequence_weights = jax.tree.map(jnp.ravel, micro.of_rows)
        # Until the first update on a batch, the old policy is this one, and needs no pass of its own.
        unmoved = {"old_logp": jax.lax.stop_gradient(found["logp"])} if "logp" in found else {}
        inputs = {**unmoved, **row_columns, **columns, **found}
        if "is_reference" in inputs:  # a pass of another shape sums in another order, which bfloat16 shows
            inputs["ref_logp"] = jnp.where(inputs["is_reference"][:, None] > 0, unmoved["old_logp"], inputs["ref_logp"])
        shares = Weights(term_weights, token_weights, sequence_weights)
        if self.paired:
            loss, metrics = evaluate_pair_terms(self.terms, hyperparameters, inputs, shares)
        else:
            loss, metrics = evaluate_terms(self.terms, hyperparameters, inputs, shares, results)
        is_own_pass = replay is None or "old_logp" in columns  # or it would compare one pass with itself
        if "sampler_logp" in columns and is_own_pass:
            gap = jnp.where(columns["mask"], jnp.abs(inputs["old_logp"] - columns["sampler_logp"]), 0)
            metrics["sampler_gap"] = (gap * token_weights).sum()
        return loss, metrics

    def _over_vocabulary(
        self, models: Mapping[str, Model], found: Mapping[str, Array], micro: MicroBatch, hyperparameters: Any
    ) -> dict[str, Any]:
        """The results of the terms that take the whole vocabulary, at each target."""
        terms = [term for term in self.terms if vocabulary.is_asked(term.inputs)]
        if not terms:
            return {}
        of_rows = {name: jnp.take_along_axis(own, micro.line, 1, mode="clip") for name, own in micro.of_rows[0].items()}
        unmoved = {"old_logp": jax.lax.stop_gradient(found["logp"])} if "logp" in found else {}
        inputs = {**unmoved, **of_rows, **micro.of_tokens[0], **found}
        return vocabulary.call_in_chunks(terms, hyperparameters, inputs, models, micro.packed.targets)


def pack_loss(
    architecture: Architecture,
    batch: Batch,
    terms: Sequence[Term],
    step: int,
    micro_batch_size: int | None,
    shards: int,
    lengths: Int[np.ndarray, " N"] | None = None,
    recording: Recording | None = None,
    others: Mapping[str, Model] = {},
) -> tuple[LanguageLoss, Stack, dict[str, Any]]:
    """A loss function, its micro-batches on the host, and its settings. A row of length 0 still counts in means."""
    static_terms, hyperparameters = split_terms(terms, step)
    asked = inputs_needed(terms)
    if "sampler_logp" in batch.columns or "old_logp" in asked:
        asked.add("logp")
    needed = asked - {
        *model_names(architecture),
        *vocabulary.NAMES,
        *vocabulary.STATES,
        "mask",
        "old_logp",
        "token_ids",
    }
    for model in vocabulary.models_needed(asked):
        require(model in others, f"A loss asks for the {model} model's logits or states, which are not offered here.")
    for name in sorted(needed):
        require(name in batch.columns, f"A loss asks for {name!r}, but no slot added that column to the batch.")
    optional = {"old_logp", "sampler_logp"}
    if {"logp", "ref_logp"} <= asked:
        optional.add("is_reference")
    columns = {name: values for name, values in batch.columns.items() if name in needed | optional}
    per_token = {name: values for name, values in columns.items() if values.shape == batch.mask.shape}
    per_row = {name: values for name, values in columns.items() if name not in per_token}
    weights = reduction_weights(terms, batch.mask, batch.group, batch.max_new_tokens)

    lengths = real_lengths(batch) if lengths is None else lengths
    tokens = cost.micro_batch_tokens(architecture)
    by_token, tight_view = (per_token | {"mask": batch.mask}, weights.terms, weights.token), _views_states(terms)
    # A term on the vocabulary is called once for each target that is packed, and a tight view has no spare lines.
    may_share = not tight_view and not vocabulary.is_asked(asked)
    original = copies.originals(batch, lengths, jax.tree.leaves(by_token)) if may_share else None
    packing = pack(batch, copies.lengths_once(lengths, original), shards, tokens, micro_batch_size, tight_view)
    packing = packing if original is None else packing.with_copies(original)
    of_tokens = jax.tree.map(packing.of_tokens, by_token)
    of_rows = jax.tree.map(packing.of_rows, (per_row, weights.sequence))
    recorded = None if recording is None else reuse.find(recording, batch, lengths, packing)
    micro_batches = MicroBatch._make(
        (packing.packed, packing.line, packing.column, of_tokens, of_rows, recorded, packing.shown)
    )
    names = frozenset(asked.intersection(model_names(architecture)))
    if vocabulary.is_asked(asked):
        names |= {"hidden"}
    longest = attention.sequence_bound(architecture.kernel, packing.longest)
    prefixed = tuple((f"{name}_", model.architecture) for name, model in others.items())
    function = LanguageLoss(architecture, static_terms, batch.paired, names, packing.width, longest, prefixed)
    return function, Stack(micro_batches, np.int32(packing.used)), hyperparameters


def _views_states(terms: Sequence[Term]) -> bool:
    """Whether a loss is shown hidden states by row, as `[N, T, D]`."""
    by_row = [term for term in terms if not vocabulary.is_asked(term.inputs)]
    return not inputs_needed(by_row).isdisjoint(("hidden", *vocabulary.STATES))


def prepare_loss(
    architecture: Architecture,
    batch: Batch,
    terms: Sequence[Term],
    step: int,
    micro_batch_size: int | None,
    frozen: Params | None = None,
    lengths: Int[np.ndarray, " N"] | None = None,
    recording: Recording | None = None,
    others: Mapping[str, Model] = {},
) -> tuple[LanguageLoss, Stack, Given]:
    """The train step's loss function, its micro-batches on the mesh, and its other arrays.

    A recording must be of the weights that the function will be given. `others` are the `ref` and the `teacher`.
    """
    mesh = architecture.mesh
    function, stack, hyperparameters = pack_loss(
        architecture, batch, terms, step, micro_batch_size, batch_shards(mesh), lengths, recording, others
    )
    products = None if recording is None or stack.micro_batches.recorded is None else recording.products
    # The backward pass is two products for each, or one if the matrix does not train.
    passes = (1 if architecture.lora else 2) + (products is None)
    meter.add_flops(passes * _flops(architecture, stack.micro_batches.packed))
    for other in others.values():
        meter.add_flops(_flops(other.architecture, stack.micro_batches.packed))
    return (
        function,
        Stack(put_on_mesh(stack.micro_batches, mesh, None, "batch"), stack.used),
        Given(hyperparameters, frozen, tuple(model.params for model in others.values()), products),
    )


@memory.explained("inspect")
def evaluate_loss(
    model: Model,
    batch: Batch,
    terms: Sequence[Term],
    step: int,
    micro_batch_size: int | None,
    others: Mapping[str, Model] = {},
    with_gradient: bool = False,
) -> float:
    """`with_gradient` adds that of the last norm's scale, which is cheap, and is finite only if the loss's is."""
    function, stack, hyperparameters = pack_loss(
        model.architecture, batch, terms, step, micro_batch_size, batch_shards(model.architecture.mesh), others=others
    )
    given = Given(hyperparameters, None, tuple(other.params for other in others.values()))
    parts = (_one(stack.micro_batches, index, model.architecture) for index in range(stack.used))
    return float(sum(hosts.fetch([_loss(function, with_gradient, model.params, part, given) for part in parts])))


def _flops(architecture: Architecture, packed: PackedRows) -> float:
    """Of one forward pass, without the padding."""
    counts, positions = np.asarray(packed.targets.count), np.asarray(packed.spans.position)
    ends = np.where(counts > 0, packed.source.max(axis=-1) + 1, 0)
    is_real = np.arange(positions.shape[-1]) < ends[..., None]
    return cost.packed_flops(architecture.config, positions[is_real], int(counts.sum()))


def inspect_batch(
    model: Model, batch: Batch, names: Collection[str], micro_batch_size: int | None
) -> dict[str, Float[np.ndarray, "N T ..."]]:
    """Any of `logp`, `entropy`, `hidden` and `value`, without gradients. After a row's last trained token it is 0."""
    architecture, lengths = model.architecture, real_lengths(batch)
    known = model_names(architecture)
    require(set(names) <= set(known), f"This model gives {', '.join(known)}, not all of {', '.join(names)}.")
    original = copies.originals(batch, lengths)
    shards, tokens = batch_shards(architecture.mesh), cost.micro_batch_tokens(architecture)
    packing = pack(batch, copies.lengths_once(lengths, original), shards, tokens, micro_batch_size)
    found = _inspect_packed(model, batch, packing, tuple(names), packing.longest)
    return found if original is None else {name: values[original] for name, values in found.items()}


def inspect_pairs_alone(model: Model, batch: Batch, name: str) -> Float[np.ndarray, "N T"]:
    """`logp` or `value` of a paired batch, each pair in a pack whose size depends on that pair alone.

    Shapes change the last bits of a result, so only then is it the same in whatever batch the pair is drawn.
    """
    shards, lengths = batch_shards(model.architecture.mesh), real_lengths(batch)
    by_size: dict[int, list[list[list[int]]]] = {}
    for row in range(0, len(lengths), 2):
        tokens = len(batch.prompts[row]) - 1 + int(lengths[row : row + 2].sum())
        by_size.setdefault(padded_length(max(tokens, _SHORTEST_ALONE)), []).append([[row, row + 1]])
    found = np.zeros(batch.mask.shape, np.float32)
    for size, packs in by_size.items():
        packs += [[]] * (-len(packs) % shards)
        count = len(packs) // shards
        packing = write_packs(batch, lengths, packs, (count, shards, size), 2, size, count)
        found += _inspect_packed(model, batch, packing, (name,), size)[name]
    return found


@meter.phase("inspect")
@memory.explained("inspect")
def _inspect_packed(
    model: Model, batch: Batch, packing: Packing, names: tuple[str, ...], longest: int
) -> dict[str, np.ndarray]:
    bound = attention.sequence_bound(model.architecture.kernel, longest)
    meter.add_flops(_flops(model.architecture, packing.packed))
    parts: list[Any] = []
    for index in range(max(packing.used, 1)):
        parts.append(_inspect(*model, _one(packing.packed, index, model.architecture), names, bound))
        if index:  # the device works on this one meanwhile, and never holds more than two results
            parts[-2] = hosts.fetch(parts[-2])
    parts[-1] = hosts.fetch(parts[-1])
    return {name: packing.unpack(np.stack([part[name] for part in parts]), batch.mask.shape) for name in names}


def _one(stacked: Any, index: int, architecture: Architecture) -> Any:
    return put_on_mesh(jax.tree.map(operator.itemgetter(index), stacked), architecture.mesh, "batch")


@functools.partial(Program, static_argnums=(0, 1))
def _loss(
    function: LanguageLoss, with_gradient: bool, params: Params, micro: MicroBatch, given: Given
) -> Float[Array, ""]:
    if not with_gradient:
        return function(params, micro, given)[0]
    # A model of the user's has no weight that is known to come last.
    last = {"final_norm": params["final_norm"]} if "final_norm" in params else params
    loss, gradient = jax.value_and_grad(lambda own: function(params | own, micro, given)[0])(last)
    return loss + sum(part.sum() for part in jax.tree.leaves(gradient))


_inspect = Program(forward, static_argnames=("architecture", "names", "longest"))
