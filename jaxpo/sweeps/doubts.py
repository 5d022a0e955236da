"""Why two arms' runs cannot be given a verdict, or need none."""

import math
import re
from collections.abc import Sequence
from typing import Any

from jaxpo.runs.record import Record
from jaxpo.sweeps.outcomes import Outcome
from jaxpo.sweeps.summaries import logged_name

_OF_EVERY_ROW = ("loss", "accuracy", "auc")  # no row can go unscored by these
_SCORING = ("method", "rubric", "judge", "weighting", "control")  # what defines a score where there is no --reward
_TRUNCATION = ("top_k", "top_p", "min_p")

EXPLAINED = {
    "not held out": "The rows that it is measured on are its training rows",
    "unscored rows": "Some rows could not be scored, and count as the worst",
    "other rows": "Measured on other rows than the baseline",
    "other measure": "Measured on another scale than the baseline; give both the same reward",
    "other sampling": "Evaluated with another top_k, top_p or min_p than the baseline; evaluate both greedily",
    "identical": "Trained exactly as the baseline did, so what sets it apart has no effect",
}


def instead_of_verdict(ours: Sequence[Outcome], theirs: Sequence[Outcome], name: str) -> str | None:
    """One of `EXPLAINED`, for finished runs in the order of their seeds and a metric such as `test/reward`."""
    split, _, metric = name.partition("/")
    metric = logged_name(metric)
    pairs = [(a.record, b.record) for a, b in zip(ours, theirs, strict=True)]
    if any(_is_trained_on(one.record, split) for one in (*ours, *theirs)):
        return "not held out"
    if metric not in _OF_EVERY_ROW and any(one.final.get(f"{split}/unscored") for one in (*ours, *theirs)):
        return "unscored rows"
    if split != "train" and not all(_has_same_rows(*pair, split) for pair in pairs):
        return "other rows"
    if not all(_has_same_measure(*pair, metric) for pair in pairs):
        return "other measure"
    if split != "train" and any(_truncation(left) != _truncation(right) for left, right in pairs):
        return "other sampling"
    return "identical" if all(_ran_alike(*pair, name) for pair in zip(ours, theirs, strict=True)) else None


def _is_trained_on(config: Record, split: str) -> bool:
    """Release 0.1 allowed it."""
    digests = config["fingerprints"]
    return split != "train" and split in digests and digests[split] == digests.get("train")


def _has_same_rows(ours: Record, theirs: Record, split: str) -> bool:
    """An arm may show the same rows in another way, as with a system message."""

    def source(config: Record) -> tuple[Any, ...]:
        arguments = config["arguments"]
        named = arguments.get(f"{split}_data") or arguments["data"]
        return str(named).replace(",pairs", "").replace(":pairs", ""), config["rows"].get(split)

    left, right = ours["fingerprints"], theirs["fingerprints"]
    if "measured" in ours and "measured" in theirs:
        left, right = ours["measured"], theirs["measured"]
    return left.get(split) == right.get(split) or source(ours) == source(theirs)


def _truncation(config: Record) -> dict[str, Any]:
    """What narrows an evaluation's samples. It raises a score by itself, whatever the model has learnt."""
    arguments = config["arguments"]
    is_sampled = arguments.get("eval_temperature")
    return {name: arguments[name] for name in _TRUNCATION if is_sampled and arguments.get(name) is not None}


def _has_same_measure(ours: Record, theirs: Record, metric: str) -> bool:
    def settings(*options: str) -> list[dict[str, Any]]:
        return [{k: v for k, v in own["arguments"].items() if k.partition(".")[0] in options} for own in (ours, theirs)]

    if metric == "loss":
        left, right = settings("loss", "reduction")
        return left == right and (ours["arguments"].get("loss") or settings("method")[0] == settings("method")[1])
    if metric not in ("reward", "reward/score"):
        return True
    left, right = settings("env")
    is_from_env = any(re.search(r"(^|[,*])env(,|$)", own["arguments"].get("reward") or "env") for own in (ours, theirs))
    # The settings of a built-in environment leave its scale as it is.
    on_scale = (key for key in left | right if key == "env" or (":" in str(left["env"]) and key != "env.turns"))
    if is_from_env and any(left.get(key) != right.get(key) for key in on_scale):
        return False
    left, right = settings("reward")
    is_named = metric == "reward" and all(own.get("reward") for own in (left, right))
    digests = [own["measures"].get("reward") for own in (ours, theirs)]
    if all(digests) and metric == "reward":
        # A method may wrap the reward for training alone, but two nested functions may share a name.
        return digests[0] == digests[1] or (is_named and left == right and "<" not in left["reward"])
    left, right = (left, right) if is_named else settings(*_SCORING)
    return left == right


def _ran_alike(ours: Outcome, theirs: Outcome, name: str) -> bool:
    if ours.final[name] != theirs.final[name] or not all("train/grad_norm" in one.final for one in (ours, theirs)):
        return False
    shared = (key for key in ("train/grad_norm", "train/loss", "train/lr") if key in ours.final and key in theirs.final)
    return all(math.isclose(ours.final[key], theirs.final[key], rel_tol=1e-6, abs_tol=1e-7) for key in shared)
