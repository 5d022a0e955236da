"""An objective on pairs. In a paired batch, each even row is a chosen response and the next one its rejected rival."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import extremes
from jaxpo.errors import require
from jaxpo.training.objective import StaticTerm, Term, Weights, call_term
from jaxpo.usercode import name_of

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

_SIDES = ("chosen", "rejected")
# Each name that a pair loss may ask for, and the array per token that it is made from.
_MADE_FROM = {
    "{}_logp": "logp",
    "ref_{}_logp": "ref_logp",
    "{}_length": "mask",
    "{}_token_logp": "logp",
    "ref_{}_token_logp": "ref_logp",
    "{}_mask": "mask",
    "{}_score": "value",
}
PAIR_NAMES = {pattern.format(side): source for pattern, source in _MADE_FROM.items() for side in _SIDES}


def per_token_names(names: Collection[str]) -> set[str]:
    """The inputs of a loss, with those of pairs replaced by what they are made from."""
    return {PAIR_NAMES.get(name, name) for name in names}


def inputs_needed(terms: Sequence[Term]) -> set[str]:
    """The arrays per token, and the columns, that an objective is computed from."""
    return per_token_names([name for term in terms for name in term.inputs])


def final_value(value: Float[Array | np.ndarray, "N T"], mask: Bool[Array | np.ndarray, "N T"]) -> Float[Array, " N"]:
    """The value at each row's last trained position, which is a reward model's score."""
    is_last = mask & (mask.cumsum(axis=-1) == mask.sum(axis=-1, keepdims=True))
    return jnp.where(is_last, value, 0).sum(axis=-1)


def pair_results(
    terms: Sequence[StaticTerm], hyperparameters: Mapping[str, Any], inputs: Mapping[str, Array]
) -> dict[str, Any]:
    """Each pair's `loss` and metrics, from arrays with a row for each response.

    A pair is right if the main loss would be higher with its sides swapped, and half right if it would be the same.
    That is the implicit reward's accuracy for DPO, and has the same meaning for any other loss.
    """
    arguments, swapped = _pair_inputs(inputs, _SIDES), _pair_inputs(inputs, _SIDES[::-1])
    count = len(inputs["mask"]) // 2

    def checked(values: Any, what: str) -> Any:
        shape = getattr(extremes.unwrapped(values), "shape", type(values).__name__)
        require(shape == (count,), f"{what} must be one value per pair, of shape ({count},), not {shape}.")
        return values

    results = {"loss": jnp.zeros(count)}
    for term in terms:
        floats, about = hyperparameters[term.name]["floats"], f"the loss {name_of(term.function)}"
        values, extras = call_term(term, floats, arguments)
        results["loss"] += hyperparameters[term.name]["weight"] * checked(values, f"The result of {about}")
        results |= {f"{term.name}/{k}": checked(v, f"The metric {k} of {about}") for k, v in extras.items()}
        if len(terms) > 1:
            results[f"loss/{term.name}"] = values
        if term is terms[0]:
            results["accuracy"] = (1 + jnp.sign(call_term(term, floats, swapped)[0] - values)) / 2
            shown = (f"{side}_{kind}" for kind in ("logp", "score") for side in _SIDES)
            results |= {name: arguments[name] for name in shown if name in term.inputs}
            if "beta" in floats and {"ref_chosen_logp", "ref_rejected_logp"} <= set(term.inputs):
                results |= _implicit_rewards(arguments, floats["beta"])
    return results


def _implicit_rewards(arguments: Mapping[str, Array], beta: Float[Array, ""]) -> dict[str, Float[Array, " N"]]:
    chosen, rejected = (beta * (arguments[f"{side}_logp"] - arguments[f"ref_{side}_logp"]) for side in _SIDES)
    return {"chosen_reward": chosen, "rejected_reward": rejected, "reward_margin": chosen - rejected}


def evaluate_pair_terms(
    terms: Sequence[StaticTerm], hyperparameters: Mapping[str, Any], inputs: Mapping[str, Array], weights: Weights
) -> tuple[Float[Array, ""], dict[str, Any]]:
    """A micro-batch's share of the mean over pairs, of the loss and of each metric."""
    share = weights.sequence.reshape(-1, 2).sum(axis=1)
    results = pair_results(terms, hyperparameters, inputs)
    means: dict[str, Any] = {}
    for name, values in results.items():
        if extremes.is_extreme(values):
            means[name] = extremes.over(values, share > 0)
        else:
            means[name] = (jnp.where(share > 0, values, 0) * share).sum()
    return means.pop("loss"), jax.lax.stop_gradient(means)


def _pair_inputs(inputs: Mapping[str, Array], sides: Sequence[str]) -> dict[str, Array]:
    paired = {name: values.reshape(-1, 2, *values.shape[1:]) for name, values in inputs.items()}
    found = {name: values[:, 0] for name, values in paired.items() if np.ndim(values) == 2}
    for place, side in enumerate(sides):
        mask = paired["mask"][:, place]
        # An empty place gets a length of 1 and a log-probability of -1, at which any loss is finite.
        found |= {f"{side}_mask": mask, f"{side}_length": jnp.maximum(mask.sum(axis=1, dtype=float), 1)}
        for prefix in ("", "ref_"):
            if f"{prefix}logp" in paired:
                tokens = found[f"{prefix}{side}_token_logp"] = jnp.where(mask, paired[f"{prefix}logp"][:, place], 0)
                found[f"{prefix}{side}_logp"] = jnp.where(mask.any(axis=1), tokens.sum(axis=1), -1)
        if "value" in paired and paired["value"].ndim == 3:  # the head's, not a column of that name
            found[f"{side}_score"] = final_value(paired["value"][:, place], mask)
    return found
