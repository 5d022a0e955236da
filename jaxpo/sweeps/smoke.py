"""A sweep shrunk to a trial of its set-up: the same arms, data and environments, with `tiny` for two steps."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxpo.commands import train
from jaxpo.commands.options import DATA_OPTIONS
from jaxpo.data import sources
from jaxpo.errors import did_you_mean, require
from jaxpo.sweeps.arms import WARM, Arm, Settings, split_warm_start
from jaxpo.sweeps.contents import is_model
from jaxpo.sweeps.spec import Spec

_AT_MOST = {"steps": 2, "batch_size": 2, "group_size": 2, "minibatches": 2, "max_new_tokens": 16, "eval_size": 2}
# These describe the real model or the real machine, or would report to a service.
_DROPPED = (
    *("tokenizer", "stop_ids", "thinking", "max_length", "mesh", "micro_batch_size", "decode_slots", "sampler_devices"),
    *("wandb", "wandb_group"),
)


def shrunk(spec: Spec) -> Spec:
    """Each arm at its first point, on the first seed."""
    whole = [arm.fixed | arm.compared | arm.points[0] for arm in spec.arms]
    given = {key for settings in whole for key in settings}
    known = [_options_of(settings) for settings in whole]
    for key in spec.smoke:
        hint = did_you_mean(key, set().union(*known))
        require(any(_is_among(key, own) for own in known), f"[smoke]: no arm has an option {key!r}.{hint}")
    arms = []
    for arm, settings, own in zip(spec.arms, whole, known, strict=True):
        # Where some arms set a key, the others have left it out on purpose.
        overrides = {k: v for k, v in spec.smoke.items() if k in settings or (k not in given and _is_among(k, own))}
        arms.append(_with_settings(arm, _small(settings, own, spec.directory) | overrides))
    return dataclasses.replace(spec, arms=arms, seeds=spec.seeds[:1], tuning_seeds=())


def _with_settings(arm: Arm, settings: Settings) -> Arm:
    """It keeps its name, which its compared values would otherwise change."""
    return dataclasses.replace(arm, table=arm.name, compared={}, fixed=settings, points=({},))


def _options_of(settings: Settings) -> dict[str, Any]:
    """The default of each option of an arm, and of its warm start."""
    known = train.train_options(train.as_recipe(settings["method"]), settings)
    if warm := split_warm_start(settings)[1]:
        of_warm = train.train_options(train.as_recipe(warm.get("method", "sft")), warm)
        known |= {WARM + name: option for name, option in of_warm.items()}
    return {name: option.default for name, option in known.items()}


def _is_among(key: str, known: Collection[str]) -> bool:
    """A function's setting, such as `env.turns`, goes with that function."""
    return key in known or key.rpartition(".")[0] in known


def _small(settings: Settings, defaults: dict[str, Any], directory: Path) -> Settings:
    small = {}
    for key, value in settings.items():
        name = key.removeprefix(WARM)
        is_swapped = name == "model" or (name not in (*DATA_OPTIONS, "reward") and is_model(value, directory))
        if name not in _DROPPED:
            small[key] = "tiny" if is_swapped else value
    for key, default in defaults.items():
        name = key.removeprefix(WARM)
        value = settings.get(key, default if name == "steps" else None)  # the other defaults are small, or unused
        is_above = name in _AT_MOST and type(value) is int and value > _AT_MOST[name]
        is_unlimited = name == "eval_size" and value is None and _holds_out(settings, key.removesuffix(name))
        if is_above or is_unlimited:
            small[key] = _AT_MOST[name]
        elif name == "overlong":  # `tiny` has a token for each byte, and a short context
            small[key] = "drop"
    return small


def _holds_out(settings: Settings, prefix: str) -> bool:
    brought = sources.held_out_of(str(settings.get(f"{prefix}data", settings.get("data"))))
    for option, split in (("eval_data", "validation"), ("test_data", "test")):
        if settings.get(prefix + option, brought.get(split)) not in (None, "none"):
            return True
    return False
