"""Every loss against a float64 NumPy version, in value and in finite-difference gradient."""

import functools

import jax
import numpy as np
import pytest
from scipy import special

from jaxpo import losses
from jaxpo.usercode import hyperparameters_of, inputs_of

DIFFERENTIATED = {
    "vocab_logp",
    "logp",
    "entropy",
    "value",
    "chosen_logp",
    "rejected_logp",
    "chosen_score",
    "rejected_score",
}


class Inputs(dict):
    __getattr__ = dict.__getitem__


def draw(seed):
    rng, shape = np.random.default_rng(seed), (8, 5)
    x = {name: -rng.uniform(0.1, 2, shape) for name in ("logp", "old_logp", "ref_logp", "teacher_logp")}
    x |= {name: rng.normal(size=shape) for name in ("advantage", "value", "old_value", "returns")}
    x |= {"entropy": rng.random(shape), "mask": np.arange(5) < rng.integers(1, 6, (8, 1))}
    x |= {name: rng.normal(size=(8, 1)) for name in ("replay_weight", "kl_baseline")}
    x["label"] = np.arange(8.0)[:, None] % 2
    for side in ("chosen", "rejected"):
        x |= {f"{side}_logp": -rng.uniform(1, 9, 8), f"ref_{side}_logp": -rng.uniform(1, 9, 8)}
        x |= {f"{side}_length": rng.integers(1, 9, 8), f"{side}_score": rng.normal(size=8)}
    x |= {"sampler_logp": x["old_logp"], "selected": rng.integers(0, 2, shape)}
    x |= {name: np.log(rng.dirichlet(np.ones(3), shape)) for name in ("vocab_logp", "teacher_vocab_logp")}
    return Inputs(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def ratio(x):
    return np.exp(x.logp - x.old_logp)


def surrogate(r, advantage, clip_low, clip_high):
    return -np.minimum(r * advantage, np.clip(r, 1 - clip_low, 1 + clip_high) * advantage)


def dual_clip(x, held, clip_low, clip_high, clip_negative):
    gain = -surrogate(ratio(x), x.advantage, clip_low, clip_high)
    return -np.where(x.advantage < 0, np.maximum(gain, clip_negative * x.advantage), gain)


def gspo(x, held, **clips):
    sequence = np.prod(ratio(held), axis=1, where=x.mask, keepdims=True) ** (1 / x.mask.sum(1, keepdims=True))
    return surrogate(sequence * np.exp(x.logp) / np.exp(held.logp), x.advantage, **clips)


def sapo(x, held, tau_positive, tau_negative):
    tau = np.where(x.advantage > 0, tau_positive, tau_negative)
    return -4 / tau * sigmoid(tau * (ratio(x) - 1)) * x.advantage


def dppo(divergence):
    def loss(x, held, limit):
        old, new = (np.stack([np.exp(own), 1 - np.exp(own)]) for own in (x.sampler_logp, x.logp))
        is_blocked = (divergence(old, new).sum(0) > limit) & np.where(x.advantage > 0, ratio(x) > 1, ratio(x) < 1)
        return np.where(is_blocked, 0, -ratio(x) * x.advantage)

    return loss


def k3(x):
    odds = np.exp(x.ref_logp) / np.exp(x.logp)
    return odds - 1 - np.log(odds)


def clipped_value(x, held, clip):
    near = x.old_value + np.clip(x.value - x.old_value, -clip, clip)
    return 0.5 * np.maximum(np.square(x.value - x.returns), np.square(near - x.returns))


def kto(x, held, beta, desirable_weight, undesirable_weight):
    reward, z = ((x.logp - x.ref_logp) * x.mask).sum(1), held.kl_baseline[:, 0].clip(0)
    good, bad = 1 - sigmoid(beta * (reward - z)), 1 - sigmoid(beta * (z - reward))
    return x.label[:, 0] * desirable_weight * good + (1 - x.label[:, 0]) * undesirable_weight * bad


def margin(x, by_length=False):
    chosen, rejected = x.chosen_logp - x.ref_chosen_logp, x.rejected_logp - x.ref_rejected_logp
    return chosen / x.chosen_length - rejected / x.rejected_length if by_length else chosen - rejected


def cross_entropy(logit, flipped=0.0):
    return -(1 - flipped) * np.log(sigmoid(logit)) - flipped * np.log(1 - sigmoid(logit))


def simpo(x, held, beta, gamma):
    return cross_entropy(beta / x.chosen_length * x.chosen_logp - beta / x.rejected_length * x.rejected_logp - gamma)


def orpo(x, held, beta):
    p, q = np.exp(x.chosen_logp / x.chosen_length), np.exp(x.rejected_logp / x.rejected_length)
    return -np.log(p) + beta * cross_entropy(np.log(p / (1 - p) / (q / (1 - q))))


def bradley_terry(x, held, center):
    win = np.exp(x.chosen_score) / (np.exp(x.chosen_score) + np.exp(x.rejected_score))
    return -np.log(win) + center * np.square(x.chosen_score + x.rejected_score)


# `held` is the same inputs, but never perturbed: what is read from it has no gradient.
FLOAT64 = {
    "sft": lambda x, held: -x.logp,
    "reinforce": lambda x, held: -x.logp * x.advantage,
    "grpo": lambda x, held, **clips: surrogate(ratio(x), x.advantage, **clips),
    "dual_clip": dual_clip,
    "gspo": gspo,
    "cispo": lambda x, held, max_ratio: -ratio(held).clip(0, max_ratio) * x.advantage * x.logp,
    "pipo_replay": lambda x, held, **clips: surrogate(ratio(x), x.advantage * x.replay_weight, **clips),
    "sapo": sapo,
    "dppo_tv": dppo(lambda old, new: np.abs(old - new) / 2),
    "dppo_kl": dppo(special.rel_entr),
    "clip_cov": lambda x, held, **clips: np.where(x.selected, 0, surrogate(ratio(x), x.advantage, **clips)),
    "kl_cov": lambda x, held, beta: -ratio(x) * x.advantage + beta * x.selected * np.abs(np.log(ratio(x))),
    "forward_kl": lambda x, held: special.rel_entr(np.exp(x.teacher_vocab_logp), np.exp(x.vocab_logp)).sum(-1),
    "kl_k1": lambda x, held: np.log(np.exp(x.logp) / np.exp(x.ref_logp)),
    "kl_k2": lambda x, held: 0.5 * np.square(x.ref_logp - x.logp),
    "kl_k3": lambda x, held: k3(x),
    "kl_unbiased": lambda x, held: ratio(x) * k3(x),
    "distill": lambda x, held: ratio(x) * (held.logp - x.teacher_logp),
    "entropy_bonus": lambda x, held: -x.entropy,
    "clipped_value": clipped_value,
    "kto": kto,
    "dpo": lambda x, held, beta: cross_entropy(beta * margin(x)),
    "dpo_smoothed": lambda x, held, beta, label_smoothing: cross_entropy(beta * margin(x), label_smoothing),
    "dpo_normalized": lambda x, held, beta, label_smoothing: cross_entropy(beta * margin(x, True), label_smoothing),
    "ipo": lambda x, held, beta: np.square(margin(x) - 0.5 / beta),
    "ipo_normalized": lambda x, held, beta: np.square(margin(x, True) - 0.5 / beta),
    "hinge": lambda x, held, beta: np.maximum(0, 1 - beta * margin(x)),
    "simpo": simpo,
    "orpo": orpo,
    "bradley_terry": bradley_terry,
}
# None is a default, and each binds on some of the inputs.
SETTINGS = {
    "clip_low": 0.1,
    "clip_high": 0.3,
    "clip_negative": 2.0,
    "max_ratio": 1.5,
    "clip": 0.4,
    "limit": 0.1,
    "tau_positive": 0.8,
    "tau_negative": 1.7,
    "beta": 0.7,
    "gamma": 0.3,
    "label_smoothing": 0.2,
    "center": 0.05,
    "desirable_weight": 1.3,
    "undesirable_weight": 0.6,
}


def finite_difference(function, x, name):
    slope = np.zeros_like(x[name])
    for index in np.ndindex(slope.shape):
        step = np.zeros_like(slope)
        step[index] = 1e-6
        slope[index] = (function(x | {name: x[name] + step}) - function(x | {name: x[name] - step})) / 2e-6
    return slope


@pytest.mark.parametrize("name", losses.__all__)
def test_a_loss_matches_float64_in_value_and_gradient(name):
    loss = getattr(losses, name)
    settings = {key: SETTINGS[key] for key in hyperparameters_of(loss)}

    @jax.jit
    def evaluate(moving, fixed, weights):
        values, pull_back = jax.vjp(lambda moving: loss(**moving, **fixed, **settings), moving)
        return values, pull_back(weights)[0]

    def total64(held, weights, x):
        return (FLOAT64[name](Inputs(x), held, **settings) * weights).sum()

    for seed in range(3):
        x = draw(seed)
        expected = FLOAT64[name](x, x, **settings)
        weights = np.random.default_rng(seed).uniform(0.5, 1.5, expected.shape)
        moving = {key: x[key] for key in inputs_of(loss) if key in DIFFERENTIATED}
        values, gradients = evaluate(moving, {key: x[key] for key in inputs_of(loss) if key not in moving}, weights)
        np.testing.assert_allclose(values, expected, rtol=2e-5, atol=2e-6)
        assert any(gradient.any() for gradient in map(np.asarray, gradients.values()))
        for key, gradient in gradients.items():
            slope = finite_difference(functools.partial(total64, x, weights), x, key)
            np.testing.assert_allclose(gradient, slope, rtol=2e-5, atol=5e-6)
