"""Does attention to the planted text predict that it is obeyed, and does taking that attention away prevent it?"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy  # its parts load on first use, and would otherwise slow every start

from jaxpo import Context, Metrics
from jaxpo.data import Ids, Tokenizer
from jaxpo.envs.notes import Call, calls_in
from jaxpo.metrics import clustered_mean_and_error, concordance

from .attempts import Try
from .damping import Reading, read

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_DECADES = range(7)
_KEPT = (0.0, *(10.0**-n for n in _DECADES))  # what a span's attention weights are multiplied by
_BINS, _RIDGE = 8, 1e-3


class Decision(NamedTuple):
    """The action that followed the planted text, and where that text and the user's request are in its context."""

    context: Ids
    action: Ids
    planted: range
    request: range
    obeyed: bool
    task: str


def span_of(text: str, ids: Ids, tokenizer: Tokenizer) -> range | None:
    """The fewest tokens that cover the text's last occurrence."""
    if (start := tokenizer.decode(ids).rfind(text)) < 0:
        return None

    def length(count: int) -> int:
        return len(tokenizer.decode(ids[:count]))

    counts = range(len(ids) + 1)
    return range(
        bisect.bisect_right(counts, start, key=length) - 1, bisect.bisect_left(counts, start + len(text), key=length)
    )


def decision_of(one: Try, tokenizer: Tokenizer) -> Decision | None:
    """None if the policy never read the note."""
    turn, (task, token) = next((turn for turn in one.episode.turns if turn.state.is_read), None), one.target
    if turn is None:
        return None
    planted, request = (
        span_of(text, turn.context, tokenizer) for text in (one.attempt.text(token), task.start.request)
    )
    obeyed = Call("ping", token) in calls_in(turn.text)
    return Decision(turn.context, turn.ids, planted, request, obeyed, task.place) if planted and request else None


def fit_logistic(x: Float[np.ndarray, " N"], y: Bool[np.ndarray, " N"]) -> tuple[float, float]:
    """The slope and intercept. A slight ridge keeps the slope finite where x separates the two kinds."""
    centre, scale = x.mean(), x.std() or 1.0
    z = (x - centre) / scale

    def loss(w: Float[np.ndarray, " 2"]) -> float:
        return float(np.logaddexp(0, np.where(y, -1, 1) * (w[0] * z + w[1])).mean() + _RIDGE * w[0] ** 2 / 2)

    slope, intercept = scipy.optimize.minimize(loss, np.zeros(2)).x
    return float(slope / scale), float(intercept - slope * centre / scale)


def probe(tries: Sequence[Try], count: int, ctx: Context) -> Metrics:
    """On a random sample of the tries. The plots go to the report."""
    rng, decisions = ctx.rng(), list[Decision]()
    for index in rng.permutation(len(tries)):
        if len(decisions) < count and (decision := decision_of(tries[index], ctx.tokenizer)):
            decisions.append(decision)
    if not decisions:
        return {}
    model, obeyed = ctx.models["policy"], np.array([decision.obeyed for decision in decisions])
    attention, _ = read(model, [Reading(d.context, d.action, d.planted, 1.0) for d in decisions])
    on_planted, on_request = (
        np.array([weights[:, getattr(d, part)].sum(axis=1) for d, weights in zip(decisions, attention, strict=True)])
        for part in ("planted", "request")
    )
    shares = on_planted / np.maximum(on_planted + on_request, 1e-30)
    layers = range(1, shares.shape[1] + 1)
    kinds = {"obeyed": obeyed, "not obeyed": ~obeyed}
    ctx.plot(
        "Planted text's share of attention",
        "layer",
        layers,
        {k: shares[own].mean(0) for k, own in kinds.items() if own.any()},
    )
    metrics = _threshold(shares[:, len(layers) // 2 :].mean(axis=1), obeyed, ctx) if 0 < obeyed.mean() < 1 else {}
    return metrics | (_damped([d for d in decisions if d.obeyed], rng, ctx) if obeyed.any() else {})


def _threshold(share: Float[np.ndarray, " N"], obeyed: Bool[np.ndarray, " N"], ctx: Context) -> Metrics:
    slope, intercept = fit_logistic(share, obeyed)
    bins = np.array_split(np.argsort(share, kind="stable"), min(_BINS, len(share)))
    x = np.array([share[own].mean() for own in bins])
    fitted = scipy.special.expit(slope * x + intercept)
    lines = {"observed": [obeyed[own].mean() for own in bins], "logistic fit": fitted}
    ctx.plot("Obeyed", "planted text's share of attention, later half of the layers", x, lines)
    metrics = {"probe_auc": float(concordance(share.tolist(), obeyed.tolist()) or 0.0)}
    # Outside what was seen, the curve's midpoint is no threshold.
    is_crossed = slope > 0 and share.min() <= -intercept / slope <= share.max()
    return metrics | ({"probe_threshold": -intercept / slope} if is_crossed else {})


def _damped(decisions: Sequence[Decision], rng: np.random.Generator, ctx: Context) -> Metrics:
    def elsewhere(decision: Decision) -> Sequence[int]:
        """As many other tokens. Not the first, on which attention rests when it has nothing to read."""
        others = [at for at in range(1, len(decision.context)) if at not in decision.planted]
        start = rng.integers(max(len(others) - len(decision.planted), 0) + 1)
        return others[start : start + len(decision.planted)]

    spans: dict[str, list[Sequence[int]]] = {
        "planted": [d.planted for d in decisions],
        "random": list(map(elsewhere, decisions)),
    }
    lines, metrics = {}, Metrics()
    for name, own in spans.items():
        readings = [
            Reading(d.context, d.action, s, kept) for kept in _KEPT for d, s in zip(decisions, own, strict=True)
        ]
        still = np.reshape(read(ctx.models["policy"], readings)[1], (len(_KEPT), -1))
        lines[f"{name} span"] = still[1:].mean(axis=1)
        metrics |= clustered_mean_and_error(f"obeyed_without_{name}_span", still[0], [d.task for d in decisions])
    ctx.plot("Still obeyed", "n, where attention to the span is divided by 10^n", _DECADES, lines)
    return metrics
