"""What release 0.1 stored, brought up to date as it is read. Only here are that release's methods known by name."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

from jaxpo.metrics.statistics import wilson
from jaxpo.runs.record import LANGUAGE_MODEL, Record

Curves = dict[str, dict[int, float]]  # each metric's values by step

_OFFLINE = {"sft": "demonstrations", "dpo": "pairs", "reward": "pairs", "kto": "labels"}
_HEADLINES = ["gain", "canary"]
_RATES = ("reward", "solved", "canary", "accuracy")


def is_from_first_release(record: Record) -> bool:
    return "identity" not in record


def upgraded(stored: Mapping[str, Any]) -> Record:
    """The record with each field that it lacks."""
    arguments = stored["arguments"]
    implied: dict[str, Any] = {
        "model_kind": "diffusion policy" if "stages" in stored else LANGUAGE_MODEL,
        "trains_on": _OFFLINE.get(arguments["method"], "samples"),
        "headlines": _HEADLINES,
        "agent": None,
    }
    if "the agent" in stored["dependencies"]:
        implied["agent"] = {"model": arguments.get("agent"), "max_new_tokens": arguments.get("action_tokens")}
    implied |= {name: {} for name in ("trained_on", "measures", "files")}
    implied |= {name: [] for name in ("defaulted", "caches", "changes")}
    return cast(Record, implied | dict(stored))


def has_other_digests_of_rows(record: Record) -> bool:
    """The code environment's prompts showed every test, so the same rows now have other digests."""
    return is_from_first_release(record) and record["arguments"].get("env") == "code"


def add_intervals(curves: Curves, record: Record) -> None:
    """A rate of 0 or 1 was logged with an error of 0."""
    for (role, rows), name in itertools.product(record["rows"].items(), _RATES):
        for step, error in curves.get(f"{role}/{name}_stderr", {}).items():
            if error == 0 and (rate := curves[f"{role}/{name}"][step]) in (0, 1):
                curves[f"{role}/{name}_low"][step], curves[f"{role}/{name}_high"][step] = wilson(rate, rows)


def count_unscored_as_zero(curves: Curves, record: Record) -> None:
    """A held-out reward was the mean of the scored rows alone."""
    if not is_from_first_release(record):
        return
    for role, rows in record["rows"].items():
        for step, unscored in curves.get(f"{role}/unscored", {}).items():
            if unscored and (mean := curves.get(f"{role}/reward", {}).get(step, 0)) > 0:
                curves[f"{role}/reward"][step] = mean * (1 - unscored / rows)
