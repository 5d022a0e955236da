"""Check a loss of your own, with no model and no data."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import extremes
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.models.head import IMPOSSIBLE
from jaxpo.training import vocabulary
from jaxpo.usercode import (
    Function,
    describe_failure,
    hyperparameters_of,
    inputs_of,
    name_of,
    split_hyperparameters,
    unwrap,
)

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool

__all__ = ["check_loss"]

# Arrays with a row per sequence or pair: [N], [N, T] or [N, T, D].
Arrays = dict[str, np.ndarray]
Evaluate = Callable[[Arrays], Arrays]

# No two axes have the same size, so that a mix-up between them shows.
_LENGTHS, _TOKENS, _WIDTH = np.array([7, 3, 1, 5, 6, 4]), 7, 4
_ROWS, _VOCABULARY = len(_LENGTHS), 300
_SIDES = ("chosen", "rejected")
_RECENT, _DISTANT = ("logp", "old_logp", "sampler_logp"), ("ref_logp", "teacher_logp")
_TOKEN_NAMES = {*_RECENT, *_DISTANT, "advantage", "mask", "entropy", "hidden", "value", "old_value", "returns"}
_TOKEN_NAMES |= {"token_ids", *vocabulary.NAMES, *vocabulary.STATES}
_COLUMNS = {"reward", "label", "kl_baseline", "replay_weight", "selected"}  # that the built-in methods add
_PAIR_FORMS = ("{}_logp", "ref_{}_logp", "{}_token_logp", "ref_{}_token_logp", "{}_mask", "{}_length", "{}_score")
_PAIR_NAMES = {form.format(side) for form in _PAIR_FORMS for side in _SIDES}
_DIFFERENTIATED = {"logp", "entropy", "hidden", "value", "logits", "vocab_logp"} | {
    f"{side}_{kind}" for side in _SIDES for kind in ("logp", "token_logp", "score")
}
# Not an identifier, so that no parameter can ask for it.
_WEIGHT = "reduction weight"

_ACROSS_ROWS = (
    "Do not reduce or index across rows: the loss sees one micro-batch. Compute a statistic of the whole batch in a "
    "slot, and pass it as a column."
)
_NOT_FINITE = (
    "Bound the argument of exp, log, sqrt or a division before the operation, since clipping or selecting its result "
    "still leaves a NaN gradient, and write log(sigmoid(x)) as jax.nn.log_sigmoid(x)."
)


def check_loss(loss: Function, /, **examples: ArrayLike) -> None:
    """Raise one AssertionError that lists everything that would go wrong in training with this loss.

    The loss is compiled and called as the trainer does it, on seeded inputs built from its parameters' names. Its
    result must have a valid shape. Its value, metrics and gradient must not depend on padding, row order or
    micro-batching, and must stay finite at the extremes.

    Args:
        loss: A loss, with any hyperparameters bound by `functools.partial`.
        **examples: Values to draw an input from, by its name: a list for a column with one value per row, an
            `[N, T]` array for one per token, or an `[N, T, D]` array. Any N and T will do. A column of your data or
            of your own slot needs one.
    """
    names = inputs_of(loss)
    for name, example in examples.items():
        unknown = f"check_loss got an example of {name!r}, which is not an input of the loss {name_of(loss)}."
        require(name in names, unknown + (did_you_mean(name, names) or " Bind hyperparameters with functools.partial."))
        require(not _is_mask(name), f"check_loss makes its own {name}; leave that example out.")
        array = np.asarray(example)
        require(array.size and array.dtype.kind not in "OSU", f"The example of {name!r} must hold numbers.")
    problems = list(_signature_problems(loss, examples)) or list(_behaviour_problems(loss, examples))
    if problems:
        raise AssertionError("\n- ".join([f"The loss {name_of(loss)} fails these checks:", *problems]))


def _signature_problems(loss: Function, examples: Mapping[str, ArrayLike]) -> Iterator[str]:
    names, parameters = inputs_of(loss), inspect.signature(loss).parameters
    if not names:
        yield "signature: it asks for no array. Name what it needs, such as logp, as positional parameters."
    if (token := _TOKEN_NAMES.intersection(names)) and (pair := _PAIR_NAMES.intersection(names)):
        yield f"signature: no method offers both {min(token)}, of a token loss, and {min(pair)}, of a pair loss."
    for name in names:
        if name not in _TOKEN_NAMES | _PAIR_NAMES and parameters[name].default is not inspect.Parameter.empty:
            yield f"signature: {name} would be looked up as a data column. A hyperparameter goes after a *."
        elif name not in (known := _TOKEN_NAMES | _PAIR_NAMES | _COLUMNS) and name not in examples:
            column = f" If it is a column of your data or of a slot, pass an example, as in {name}=[1, 2]."
            yield f"signature: jaxpo offers no input {name}.{did_you_mean(name, sorted(known))}{column}"
    for name, parameter in hyperparameters_of(loss).items():
        if parameter.default is parameter.empty:
            yield f"signature: {name} has no value. Give it a default, or bind one with functools.partial."


def _behaviour_problems(loss: Function, examples: Mapping[str, ArrayLike]) -> Iterator[str]:
    names = inputs_of(loss)
    pairs = not _PAIR_NAMES.isdisjoint(names)
    evaluate, batch = _as_in_training(loss, pairs), _ordinary_batch(names, pairs, examples)
    try:
        expected = evaluate(batch)
    except Exception as error:
        yield f"{'shape' if isinstance(error, _ShapeError) else 'call'}: {_explain(error)}"
        return

    last_axes = {name: values.shape[2] for name, values in batch.items() if values.ndim == 3}
    if vocabulary.is_asked(names) and (problem := vocabulary.problem_with_chunks(loss, last_axes)):
        yield f"chunks: it {problem}"

    for check, change, rearranged, fix in _INVARIANCES:
        try:
            difference = _first_difference(expected, rearranged(evaluate, batch), names, batch)
        except Exception as error:
            difference = _explain(error).rstrip(".")
        if difference:
            yield f"{check}: {change}, {difference}.\n  {fix}"

    if broken := _first_not_finite(expected, names, batch):
        yield f"finite: on ordinary inputs, {broken}.\n  If an input has another range, pass an example of it."
        return
    cases = []
    for description, changes in (_pair_extremes if pairs else _token_extremes)(batch).items():
        if changes.keys() & {*names, "mask", "chosen_mask"}:
            extreme = batch | changes
            if broken := _first_not_finite(evaluate(extreme), names, extreme):
                cases.append(f"with {description}, {broken}")
    if cases:
        yield "finite: " + ";\n  ".join(cases) + f".\n  {_NOT_FINITE}"


class _ShapeError(InputError):
    pass


def _explain(error: Exception) -> str:
    if isinstance(error, _ShapeError):
        return str(error)
    traced = isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError)
    hint = " Its arrays and floats are traced, so use jax.numpy, and branch with jnp.where." if traced else ""
    return f"it raises {describe_failure(error)}.{hint}"


def _is_mask(name: str) -> bool:
    return name in ("mask", "chosen_mask", "rejected_mask")


def _mask_of(name: str, batch: Mapping[str, Any]) -> Any:
    """The mask that goes with an input."""
    return batch["mask"] if "mask" in batch else batch["rejected_mask" if "rejected" in name else "chosen_mask"]


def _select(mask: Bool[Array, "N T"], values: Array) -> Array:
    """Zero at masked positions, or in rows with no trained token."""
    keep = mask.any(axis=1) if values.ndim == 1 else mask
    return jnp.where(keep.reshape(keep.shape + (1,) * (values.ndim - keep.ndim)), values, 0)


def _as_in_training(loss: Function, pairs: bool) -> Evaluate:
    """From a batch to the value, metrics and gradients, each with what the trainer would discard set to 0."""
    function, names = unwrap(loss)[0], inputs_of(loss)
    floats, constants = split_hyperparameters(loss, step=1)

    def argument(name: str, batch: Mapping[str, Array]) -> Array:
        if _is_mask(name):
            return batch[name]
        values = _select(_mask_of(name, batch), batch[name])
        return values[:, None] if values.ndim == 1 and not pairs else values

    def total(moving: Mapping[str, Array], batch: Mapping[str, Array], floats: Mapping[str, Array]) -> Any:
        result = function(*(argument(name, {**batch, **moving}) for name in names), **floats, **constants)
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        values, metrics = result if has_metrics else (result, {})
        found = {"the value": values} | {f"the metric {name}": extremes.unwrapped(own) for name, own in metrics.items()}
        found = {what: _checked(what, values, _mask_of("", batch), pairs) for what, values in found.items()}
        weight = batch[_WEIGHT] if found["the value"].ndim == 2 else batch[_WEIGHT][:, 0]
        return (found["the value"] * weight).sum(), found

    @jax.jit
    def compiled(batch: Mapping[str, Array], floats: Mapping[str, Array]) -> dict[str, Array]:
        moving = {name: batch[name] for name in names if name in _DIFFERENTIATED}
        gradients, found = jax.grad(total, has_aux=True)(moving, batch, floats)
        return found | {f"the gradient for {name}": gradient for name, gradient in gradients.items()}

    def evaluate(batch: Arrays) -> Arrays:
        found = jax.device_get(compiled(batch, floats))
        return {what: found[what] for what in sorted(found, reverse=True)}  # the value first, the gradients last

    return evaluate


def _checked(what: str, values: Any, mask: Bool[Array, "N T"], pairs: bool) -> Array:
    shape = jnp.shape(values) if isinstance(values, jax.Array | np.ndarray | float | int) else None
    if shape == (len(mask),) or (shape == (len(mask), 1) and not pairs):
        return _select(mask, jnp.reshape(values, -1)).astype(jnp.float32)
    if shape == mask.shape and not pairs:
        return _select(mask, values).astype(jnp.float32)
    wanted = "one per pair [N]" if pairs else "one per token [N, T] or per sequence [N]"
    got = f"has shape {list(shape)}" if shape else "is one number" if shape == () else f"is a {type(values).__name__}"
    if shape is None:
        fix = "Return an array, or an array and a dict of metrics."
    elif shape[:1] == mask.shape[:1]:
        fix = "Look for an [N] array that was broadcast against an [N, 1] one, or an axis left to sum over."
    else:
        fix = "Leave out the mean or sum over rows: jaxpo reduces over the whole batch."
    raise _ShapeError(f"{what} must be {wanted}, but for [N, T] = {list(mask.shape)} it {got}. {fix}")


def _ordinary_batch(names: tuple[str, ...], pairs: bool, examples: Mapping[str, ArrayLike]) -> Arrays:
    rng, shape = np.random.default_rng(0), (_ROWS, _TOKENS)
    signs = np.resize([1, -1], _ROWS)

    def logps(keys: tuple[str, ...]) -> Arrays:
        shared = 0.1 + rng.exponential(size=shape)
        return {key: -shared * np.exp(0.3 * rng.normal(size=shape)) for key in keys}

    batch = {
        _WEIGHT: rng.uniform(0.5, 1.5, shape),
        "label": signs.clip(0),
        "reward": rng.normal(size=_ROWS),
        "replay_weight": rng.normal(size=_ROWS),
    }
    if pairs:
        for side, lengths in zip(_SIDES, (_LENGTHS, np.roll(_LENGTHS, 1)), strict=True):
            batch |= logps((f"{side}_token_logp", f"ref_{side}_token_logp"))
            batch |= {f"{side}_mask": np.arange(_TOKENS) < lengths[:, None], f"{side}_score": rng.normal(size=_ROWS)}
        batch |= _sums(batch)
    else:
        batch |= logps(_RECENT + _DISTANT)
        batch |= {name: rng.normal(size=shape) for name in ("value", "old_value", "returns")}
        batch |= {"entropy": rng.exponential(size=shape), "hidden": rng.normal(size=(*shape, _WIDTH))}
        batch |= {"advantage": signs * rng.uniform(0.2, 2, _ROWS), "mask": np.arange(_TOKENS) < _LENGTHS[:, None]}
        batch["mask"][4, 2:4] = False  # as between two turns of an episode
        batch |= {name: rng.normal(size=(*shape, _WIDTH)) for name in vocabulary.STATES if name in names}
        if vocabulary.is_asked(names) or "token_ids" in names:
            batch |= _distributions(3 * rng.normal(size=(3, *shape, _VOCABULARY)))
            batch["token_ids"] = rng.integers(0, _VOCABULARY, shape)
    batch |= {name: rng.uniform(0.1, 1, _ROWS) for name in names if name not in batch}
    for name, example in examples.items():
        array = np.asarray(example)
        pool, wanted = array.reshape(-1, *array.shape[2:]), shape if array.ndim > 1 else shape[:1]
        batch[name] = pool[np.resize(rng.permutation(len(pool)), wanted)]
    if not pairs:
        batch["advantage"] = np.broadcast_to(batch["advantage"].reshape(_ROWS, -1), shape)
    exact = {name: values for name, values in batch.items() if _is_mask(name) or name == "token_ids"}
    return {name: values.astype(np.float32) for name, values in batch.items()} | exact


def _distributions(logits: np.ndarray) -> Arrays:
    """From the policy's, the reference's and the teacher's logits."""
    logp = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    both = [values.astype(np.float32) for pair in zip(logits, logp, strict=True) for values in pair]
    return dict(zip(vocabulary.NAMES, both, strict=True))


def _vocabulary_extremes(batch: Arrays) -> dict[str, Arrays]:
    if "logits" not in batch:
        return {}
    usual = np.stack([batch[name] for name in vocabulary.NAMES[::2]]).astype(np.float64)
    return {
        "every model sure of a token of its own": _distributions(100.0 * (usual == usual.max(-1, keepdims=True))),
        "all distributions equal": _distributions(usual[[0, 0, 0]]),
        "a banned stop token": _distributions(np.where(np.arange(usual.shape[-1]) == 0, IMPOSSIBLE, usual)),
    }


def _sums(batch: Arrays) -> Arrays:
    """A pair's lengths and summed log-probs, in keeping with its tokens."""
    sums = {f"{side}_length": batch[f"{side}_mask"].sum(axis=1, dtype=np.float32) for side in _SIDES}
    for name in (*_SIDES, "ref_chosen", "ref_rejected"):
        sums[f"{name}_logp"] = np.where(_mask_of(name, batch), batch[f"{name}_token_logp"], 0).sum(axis=1)
    return sums


def _padded(evaluate: Evaluate, batch: Arrays, axis: int) -> Arrays:
    def pad(name: str, values: np.ndarray) -> np.ndarray:
        filler = 0 if _is_mask(name) or name in (_WEIGHT, "token_ids") else np.nan
        return np.pad(values, [(0, 3 if i == axis else 0) for i in range(values.ndim)], constant_values=filler)

    found = evaluate({name: pad(name, values) for name, values in batch.items()})
    return {what: values[:_ROWS, :_TOKENS] if values.ndim > 1 else values[:_ROWS] for what, values in found.items()}


def _shuffled(evaluate: Evaluate, batch: Arrays) -> Arrays:
    order = np.array([3, 0, 5, 2, 1, 4])
    found = evaluate({name: values[order] for name, values in batch.items()})
    return {what: values[np.argsort(order)] for what, values in found.items()}


def _row_by_row(evaluate: Evaluate, batch: Arrays) -> Arrays:
    parts = [evaluate({name: values[row : row + 1] for name, values in batch.items()}) for row in range(_ROWS)]
    return {what: np.concatenate([part[what] for part in parts]) for what in parts[0]}


_INVARIANCES: tuple[tuple[str, str, Callable[[Evaluate, Arrays], Arrays], str], ...] = (
    (
        "padding",
        "with more masked columns",
        functools.partial(_padded, axis=1),
        "Masked inputs are 0, but they still count in a mean, and exp(0) is 1. Select by the mask before reducing "
        "along the tokens, and divide by its sum, not by T.",
    ),
    ("padding", "with empty rows added", functools.partial(_padded, axis=0), _ACROSS_ROWS),
    ("row order", "with the rows shuffled", _shuffled, "A row's position and neighbours mean nothing; use a column."),
    ("micro-batching", "with one row at a time", _row_by_row, _ACROSS_ROWS),
)


def _token_extremes(batch: Arrays) -> dict[str, Arrays]:
    def filled(value: float, *names: str) -> Arrays:
        return {name: np.full_like(batch[name], value) for name in names}

    def first_token(logp: float, old_logp: float) -> Arrays:
        first = np.arange(_TOKENS) == 0
        values = (logp, old_logp, old_logp)
        return {name: np.where(first, value, batch[name]) for name, value in zip(_RECENT, values, strict=True)}

    # A reference or teacher can be any distance away. The policy that sampled is only a few updates old, so its
    # log-ratio stops at 20, where a bare exp still fits in float32.
    return {
        **_vocabulary_extremes(batch),
        "every log-prob 0": filled(0, *_RECENT, *_DISTANT),
        "every log-prob -100": filled(-100, *_RECENT, *_DISTANT),
        "a policy far below the reference": filled(-100, *_RECENT) | filled(0, *_DISTANT),
        "a policy far above the reference": filled(0, *_RECENT) | filled(-100, *_DISTANT),
        "a ratio of exp(20)": first_token(-1, -21),
        "a ratio of exp(-20)": first_token(-21, -1),
        "all log-probs equal, as at the first step": dict.fromkeys(_RECENT + _DISTANT, batch["logp"]),
        "zero advantage": filled(0, "advantage"),
        "zero entropy": filled(0, "entropy"),
        "values equal to their returns": dict.fromkeys(("value", "old_value"), batch["returns"]),
        "one-token rows": {"mask": batch["mask"] & (np.arange(_TOKENS) == 0)},
    }


def _pair_extremes(batch: Arrays) -> dict[str, Arrays]:
    first = np.arange(_TOKENS) == 0

    def with_sums(changes: Arrays) -> Arrays:
        return changes | _sums(batch | changes)

    def totals(*logps: float) -> Arrays:
        names = [f"{name}_token_logp" for name in (*_SIDES, "ref_chosen", "ref_rejected")]
        tokens = [np.broadcast_to(np.float32(logp) * first, (_ROWS, _TOKENS)) for logp in logps]
        return with_sums(dict(zip(names, tokens, strict=True)))

    def scores(chosen: float, rejected: float) -> Arrays:
        return {"chosen_score": np.full(_ROWS, chosen, "f4"), "rejected_score": np.full(_ROWS, rejected, "f4")}

    unmoved = with_sums({f"ref_{side}_token_logp": batch[f"{side}_token_logp"] for side in _SIDES})
    return {
        "every log-prob 0": totals(0, 0, 0, 0),
        "every log-prob -100": totals(-100, -100, -100, -100),
        "a pair far on the right side": totals(0, -100, -100, 0) | scores(20, -20),
        "a pair far on the wrong side": totals(-100, 0, 0, -100) | scores(-20, 20),
        "zero margin, as at the first step": unmoved | scores(0, 0),
        "one-token responses": with_sums({f"{side}_mask": batch[f"{side}_mask"] & first for side in _SIDES}),
    }


def _first_difference(expected: Arrays, found: Arrays, names: tuple[str, ...], batch: Arrays) -> str | None:
    for what, before in expected.items():
        after = found.get(what)
        if after is None or after.shape != before.shape:
            return f"{what} changes its shape"
        # Sums of another length round differently, by an amount that goes with their largest terms.
        slack = 1e-5 * np.abs(before[np.isfinite(before)]).max(initial=0.1)
        for index in map(tuple, np.argwhere(~np.isclose(after, before, rtol=1e-4, atol=slack, equal_nan=True))):
            return f"{what} goes from {before[index]:.5g} to {after[index]:.5g} {_where(index, names, batch)}"
    return None


def _first_not_finite(found: Arrays, names: tuple[str, ...], batch: Arrays) -> str | None:
    for what, values in found.items():
        for index in map(tuple, np.argwhere(~np.isfinite(values))):
            return f"{what} is {values[index]} {_where(index, names, batch)}"
    return None


def _where(index: tuple[int, ...], names: tuple[str, ...], batch: Arrays) -> str:
    """A position, and the inputs there: a whole row of them for a value per sequence."""

    def shown(name: str) -> str:
        values = batch[name][index[: min(batch[name].ndim, 2)]]
        if values.ndim == 0:
            return f"{values:.4g}"
        trained = values if len(index) > 1 else values[_mask_of(name, batch)[index[0]]]
        return "[" + ", ".join(f"{value:.3g}" for value in trained) + "]"

    inputs = [f"{name}={shown(name)}" for name in names if not _is_mask(name) and batch[name].ndim < 3]
    place = f"at row {index[0]}" + (f", token {index[1]}" if len(index) > 1 else "")
    return f"{place} ({', '.join(inputs)})" if inputs else place
