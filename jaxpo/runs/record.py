"""A run's `config.json`."""

import hashlib
import importlib.metadata
import json
import platform
from typing import Any, NotRequired, TypedDict

import jaxpo

FORMAT_VERSION = 1
LANGUAGE_MODEL = "language model"

# These options never change the maths, so a resumed run may set them anew.
FREE = (
    *("out", "save_every", "keep_checkpoints", "quiet", "profile", "wandb", "wandb_group", "accept_changed_code"),
    *("mesh", "micro_batch_size", "reference_cache", "decode_slots", "attention", "reward_threads", "skip_no_signal"),
    *("parallel_envs", "deterministic", "hosts", "host_id", "coordinator", "callback"),
)
# These are compared by the fingerprint of this name, so files may move.
FINGERPRINTED = {"model": "model", "data": "train", "eval_data": "eval", "test_data": "test"}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")

Arguments = dict[str, Any]  # each option's value as JSON, and the method's name


class Adapter(TypedDict):
    rank: int
    alpha: float
    targets: list[str]
    base: str | None  # the hub name or folder of the model under it; None if the run holds a copy


class Agent(TypedDict):
    """A second model that plays the rows in place of `--model`."""

    model: str | None  # None for another copy of the starting model
    max_new_tokens: int | None  # None if it was not recorded


class Change(TypedDict):
    """What made a resumed run unlike an unbroken one."""

    after_step: int
    what: list[str]
    replaced: dict[str, str | None]  # the earlier digest of each part of the code that changed


class Facts(TypedDict):
    """What a run's model and data come to. A role is `train`, `eval` or `test`."""

    model_kind: str
    parameters: int
    rows: dict[str, int]  # by role
    dropped_rows: dict[str, int]  # for their length
    trained_on: dict[str, int]  # held-out rows that are also trained on
    dependencies: dict[str, str]  # digests of other models and files, which a resume must find unchanged
    # Of a language model:
    head: NotRequired[str | None]
    trains_on: NotRequired[str]  # samples, demonstrations, pairs or labels
    adapter: NotRequired[Adapter | None]
    agent: NotRequired[Agent | None]
    measured: NotRequired[dict[str, str]]  # a digest of each role's held-out prompts
    # Of a model that acts in a simulator:
    row_name: NotRequired[str]
    environment: NotRequired[str]
    horizon: NotRequired[int]
    sampler: NotRequired[dict[str, int]]
    stages: NotRequired[list[tuple[str, int]]]  # each one's name and steps


class Record(Facts):
    format_version: int
    arguments: Arguments
    directory: str  # which the arguments' paths are relative to
    fingerprints: dict[str, str]  # of the model, and of each role's rows
    versions: dict[str, str]
    devices: str
    defaulted: list[str]  # the options that followed from the machine
    headlines: list[str]
    measures: dict[str, str]
    identity: NotRequired[dict[str, str]]  # a digest of each part of the user's code
    code: NotRequired[dict[str, str | None]]  # in place of that, in release 0.1
    files: dict[str, str]  # that the code has read
    caches: list[str]  # the parts of it that it changes itself
    changes: list[Change]


def versions() -> dict[str, str]:
    own = {"jaxpo": jaxpo.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _PACKAGES}


def run_identity(record: Record) -> str:
    """A digest of what determines a run's weights at a given step."""
    arguments = {k: v for k, v in record["arguments"].items() if k not in (*FREE, *FINGERPRINTED, "steps")}
    parts: list[object] = [arguments, record["fingerprints"], record["dependencies"]]
    if record.get("identity") or record["changes"]:
        parts += [record["identity"], record["files"], record["changes"]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
