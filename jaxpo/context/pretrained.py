"""What `--model` names: `tiny`, a folder, a hub model, a PEFT adapter, an earlier run, or a Flax model."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import jax
import numpy as np

from jaxpo import endpoints
from jaxpo.data import overlap
from jaxpo.data.tokenizers import ByteTokenizer, HubTokenizer, Tokenizer, load_tokenizer
from jaxpo.errors import InputError, require
from jaxpo.identity import files as digests
from jaxpo.models import hub, lora, own, peft
from jaxpo.models.architecture import Architecture, Params, split_params
from jaxpo.models.config import DecoderConfig, tiny_settings
from jaxpo.models.families import is_reward_model, read_config, reward_model_settings, text_settings
from jaxpo.models.pieces import Pieces, to_devices
from jaxpo.models.weights import read_weights
from jaxpo.runs import bucket, checkpoint, folder, kept, trust
from jaxpo.runs.record import LANGUAGE_MODEL, Record, run_identity
from jaxpo.usercode import load_function

# What a model's scalar head predicts.
Head = Literal["value", "reward"]
CHAT = "jaxpo_chat"  # in an export's config.json: whether its run sent text through the chat template


class Weights(NamedTuple):
    """Weights that have not been read, or even downloaded.

    Attributes:
        fingerprint: Changes when they do.
        read: The `Pieces`, or arrays, of an architecture without adapters; a run's adapter is merged in.
        head: The scalar head that comes with them.
        address: A hub name or folder where they stay. `tiny` has none, and nor has a run, which may train on.
        record: That of the run that they come from.
        trained: The rows that this run, and those before it, trained on.
        folder: Where their files are, unless that is the hub or a run.
    """

    fingerprint: str
    read: Callable[..., Params]
    head: Head | None = None
    address: str | None = None
    record: Record | None = None
    trained: Callable[[], overlap.Digests] = overlap.Digests
    folder: Path | None = None

    def load(self, architecture: Architecture, for_inference: bool = False) -> Params:
        """On the architecture's mesh, in float32, or with the matrices in the compute dtype."""
        like = architecture.abstract_for_inference() if for_inference else architecture.abstract_params()
        return to_devices(self.read(architecture), like)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model whose small files have been read."""

    settings: dict[str, Any]  # its config.json
    generation: dict[str, Any]  # its generation_config.json
    config: DecoderConfig
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]
    weights: Weights

    @property
    def chats(self) -> bool:
        """Whether text is put to it as a user's message: as in its run, or else if it has a template."""
        record = self.weights.record
        as_trained = self.settings.get(CHAT) if record is None else record["arguments"]["chat"]
        return bool(self.tokenizer.template if as_trained is None else as_trained)

    def describe(self, target: Path, dtype: str = "float32", **changes: Any) -> None:
        """Write the Hugging Face files of this model, all but the weights."""
        stop_ids = list(self.stop_ids) if len(self.stop_ids) > 1 else self.stop_ids[0]
        settings = self.settings | {"dtype": dtype, "torch_dtype": dtype, "eos_token_id": stop_ids} | changes
        generation = {key: value for key, value in self.generation.items() if key != "_from_model_config"}
        (target / "config.json").write_text(json.dumps(settings, indent=2))
        (target / "generation_config.json").write_text(json.dumps(generation | {"eos_token_id": stop_ids}, indent=2))
        self.tokenizer.save(target)


def open_pretrained(
    name: str, tokenizer_name: str | None = None, stop_ids: Sequence[int] = (), seed: int = 0
) -> Pretrained:
    tokenizer = None if tokenizer_name is None else _named_tokenizer(tokenizer_name)
    generation: dict[str, Any] = {}
    if name == "tiny":
        tokenizer = tokenizer or ByteTokenizer()
        settings = tiny_settings(tokenizer.vocab_size) | {"bos_token_id": None}
        config = read_config(settings, name)
        weights = Weights("tiny", lambda architecture: architecture.random_params(jax.random.key(seed)))
    elif ".py:" in name:
        tokenizer = tokenizer or ByteTokenizer()
        settings, config, weights = _own_model(name, tokenizer.vocab_size, seed)
    else:
        files, locate = _locate(name)
        with_tokenizer = files
        if peft.is_adapter(files):
            files, settings, locate = _with_adapter(name, files)
            with_tokenizer = with_tokenizer if (with_tokenizer / "tokenizer_config.json").exists() else files
        else:
            settings = text_settings(hub.read_json(files / hub.CONFIG_FILE))
        config, weights = _config_of(settings, name), locate()
        weights = weights._replace(head="reward") if is_reward_model(settings) else weights
        tokenizer = tokenizer or load_tokenizer(with_tokenizer, settings.get("model_type") != own.MODEL_TYPE)
        if (files / "generation_config.json").exists():
            generation = hub.read_json(files / "generation_config.json")

    from_hub = tokenizer if isinstance(tokenizer, HubTokenizer) else None
    require(
        tokenizer.vocab_size <= config.vocab_size or (from_hub and from_hub.keep_below(config.vocab_size)),
        f"The tokenizer has {tokenizer.vocab_size} tokens, but the model {name} has only {config.vocab_size}.",
    )
    declared = (tokenizer.eos_id, generation.get("eos_token_id"), settings.get("eos_token_id"))
    listed = (*declared, from_hub.end_of_turn() if from_hub else None, list(stop_ids))
    stops = tuple(
        dict.fromkeys(i for ids in listed if ids is not None for i in (ids if isinstance(ids, list) else [ids]))
    )
    require(stops, f"The model {name} has no end-of-sequence token. Name one with --stop-ids.")
    for stop in stops:
        require(0 <= stop < config.vocab_size, f"The stop id {stop} is outside the vocabulary of {config.vocab_size}.")
    return Pretrained(settings, generation, config, tokenizer, stops, weights)


def _config_of(settings: Mapping[str, Any], name: str) -> DecoderConfig:
    if settings.get("model_type") != own.MODEL_TYPE:
        return read_config(settings, name)
    named = settings["function"]
    file, _, function = named.rpartition(":")
    if not Path(file).is_file():
        named = trust.model_with(settings["code"])
        fix = f"If it has moved, name it once at its new place, as in `jaxpo sample {Path(file).name}:{function}`."
        require(named is not None, f"The model {name} holds weights for the code in {file}, which is not there. {fix}")
    trust.require_trusted("model", named, f"name it once, as in `jaxpo sample {named}`.")
    build = load_function(named, {}, "model")
    changed = f"The model {name} holds weights for {named}, whose code has changed since. Restore that code."
    require(own.code_digest(build) == settings["code"], changed)
    return own.config_of(build, settings["vocab_size"])


def _own_model(name: str, vocab_size: int, seed: int) -> tuple[dict[str, Any], DecoderConfig, Weights]:
    build, (file, _, function) = load_function(name, {}, "model"), name.rpartition(":")
    config, named = own.config_of(build, vocab_size), f"{Path(file).expanduser().resolve()}:{function}"
    code = own.code_digest(build)
    trust.remember_model(named, code)
    settings = {
        "model_type": own.MODEL_TYPE,
        "function": named,
        "code": code,
        "vocab_size": vocab_size,
    }

    def read(architecture: Architecture) -> Params:
        return {key: Pieces(iter([weight])) for key, weight in own.starting_params(build, vocab_size, seed).items()}

    return settings, config, Weights(code, read)


def _with_adapter(name: str, adapter: Path) -> tuple[Path, dict[str, Any], Callable[[], Weights]]:
    """As `_locate`, for a PEFT adapter merged into its base, with the base's settings."""
    own_settings = hub.read_json(adapter / peft.CONFIG_FILE)
    peft.check_settings(adapter, own_settings)
    base, revision = own_settings["base_model_name_or_path"], own_settings.get("revision")
    try:
        files, locate = _locate(f"{base}@{revision}" if revision else base)
    except InputError as error:
        raise InputError(f"{name} is an adapter, whose base cannot be opened. {error}") from error
    settings = text_settings(hub.read_json(files / hub.CONFIG_FILE))
    require(not folder.is_run(files.parent) or files == Path(base), f"{name} is an adapter for a run. Export that run.")
    if own_settings.get("task_type") == "SEQ_CLS":
        settings |= reward_model_settings(settings, ())

    def merged() -> Weights:
        weights, config = locate(), read_config(settings, name)
        changes = peft.read_changes(adapter, own_settings, config)
        stored = (adapter / peft.CONFIG_FILE, adapter / peft.WEIGHTS_FILE)
        fingerprint = hashlib.sha256("".join([weights.fingerprint, *map(digests.digest, stored)]).encode()).hexdigest()
        read = functools.partial(weights.read, changes=changes)
        return Weights(fingerprint[:16], read, address=str(adapter.resolve()), folder=weights.folder)

    return files, settings, merged


class Precedent(NamedTuple):
    """What a run takes over from its own past, or from the runs that it is compared with.

    Attributes:
        commits: The fingerprint that each model had, by its name.
        tokenizer: The run, if its own copy of the tokenizer and the template stands in for the model's.
    """

    commits: Mapping[str, str] = {}
    tokenizer: str | None = None

    def pinned(self, model: str) -> str:
        return as_recorded(model, self.commits.get(os.path.normpath(model)))


def commits_of(records: Iterable[Record]) -> dict[str, str]:
    found: dict[str, str] = {}
    for record in records:
        arguments, others = record["arguments"], record["dependencies"]
        own = {label.removeprefix("the model "): digest for label, digest in others.items()}
        if (agent := record.get("agent")) and agent["model"]:
            own[agent["model"]] = others["the agent"]
        found = own | {os.path.normpath(str(arguments["model"])): record["fingerprints"]["model"]} | found
    return found


def as_recorded(name: str, fingerprint: str | None) -> str:
    """The model's name, with the commit that a run recorded if the hub has moved on. Some mirrors know no commits."""
    if not re.fullmatch("[0-9a-f]{40}", fingerprint or "") or Path(name).expanduser().exists():
        return name
    with contextlib.suppress(InputError):  # its branch may be gone
        if hub.open_snapshot(name).commit == fingerprint:
            return name
    return f"{name.partition('@')[0]}@{fingerprint}"


def adapter_of(record: Record) -> lora.Lora | None:
    stored = record["adapter"]
    if stored is None:
        return None
    return lora.Lora(
        stored["rank"], stored["alpha"], tuple(stored["targets"]), record["arguments"].get("lora_base_bits")
    )


def trained_params(run: Path, step: int, architecture: Architecture) -> Params:
    """What a run's checkpoint holds, on the mesh: its adapter or else every weight, and its head."""
    return checkpoint.restore_params(run, step, _trained_shapes(run, architecture))


def _trained_shapes(run: Path, architecture: Architecture) -> Params:
    record = folder.read_record(run)
    stored = dataclasses.replace(architecture, lora=adapter_of(record), scalar_head=record["head"] is not None)
    like = stored.abstract_params()
    return split_params(like)[0] if stored.lora else like


def _locate(name: str) -> tuple[Path, Callable[[], Weights]]:
    """The folder with the model's small files, and how to find its weights once those have been checked."""
    in_process = "Only a judge or a refiner can be an endpoint: this model must run in this process."
    require(not name.startswith(endpoints.PREFIX), f"{name} is an endpoint. {in_process}")
    path = (at := kept.locate(name)).path
    require(folder.is_run(path) or not bucket.is_address(name), f"There is no jaxpo run at {name}.")
    if folder.is_run(path):
        kind = folder.read_record(path)["model_kind"]
        require(kind == LANGUAGE_MODEL, f"The run {name} holds a {kind}, not a {LANGUAGE_MODEL}.")
        step = at.saved_step()
        require(checkpoint.has_weights(path, step), f"The checkpoint of the run {name} holds no weights.")
        return path / folder.MODEL, lambda: _run_weights(path, step)
    if path.exists():
        require(path.is_dir(), f"The model {name} is a file. Give the folder that holds config.json and the weights.")

        def read(architecture: Architecture, changes: Mapping[str, peft.Change] = {}) -> Params:
            return read_weights(path, architecture.abstract_params(), architecture.config, changes)

        return path, lambda: Weights(
            hub.folder_fingerprint(path), read, address=str(path.resolve()), folder=path.resolve()
        )
    snapshot = hub.open_snapshot(name)

    def download(architecture: Architecture, changes: Mapping[str, peft.Change] = {}) -> Params:
        return read_weights(snapshot.with_weights(), architecture.abstract_params(), architecture.config, changes)

    return snapshot.with_tokenizer(), lambda: Weights(snapshot.commit, download, address=snapshot.repository)


def _run_weights(run: Path, step: int) -> Weights:
    record = folder.read_record(run)
    adapter = adapter_of(record)

    def read(architecture: Architecture) -> Params:
        params = checkpoint.read_params(run, step, _trained_shapes(run, architecture))
        if adapter is not None:
            factors = {name: np.stack(list(pieces.stream)) for name, pieces in params["layers"].items()}
            params |= _base_of(run, record).read(architecture.base)
            base = lora.as_trained_on(adapter, architecture.config, params["layers"])
            params["layers"] = lora.merge(adapter, base, factors)
        return {name: value for name, value in params.items() if name != "scalar_head" or architecture.scalar_head}

    fingerprint, trained = f"{run_identity(record)}@{step}", functools.partial(overlap.load, run / folder.MODEL)
    return Weights(fingerprint, read, cast(Head | None, record["head"]), record=record, trained=trained)


def _base_of(run: Path, record: Record) -> Weights:
    """The weights that a run's adapter was trained on. The run holds a copy of those that have no address."""
    assert record["adapter"] is not None
    address, fingerprint = record["adapter"]["base"], record["fingerprints"]["model"]
    if address is None:
        return _locate(str(run / folder.MODEL))[1]()
    about = f"The run {run} holds an adapter for the model {address}"
    require(Path(address).is_dir() or not Path(address).is_absolute(), f"{about}, which is no longer there.")
    files, locate = _locate(address if Path(address).is_absolute() else f"{address}@{fingerprint}")
    base = _with_adapter(address, files)[2]() if peft.is_adapter(files) else locate()
    require(base.fingerprint == fingerprint, f"{about}, which has changed since.")
    return base


def _named_tokenizer(name: str) -> Tokenizer:
    if name == "byte":
        return ByteTokenizer()
    path = kept.locate(name).path
    if folder.is_run(path):
        path /= folder.MODEL
    require(path.exists() or path.suffix != ".model", f"--tokenizer {name}: there is no such file.")
    return load_tokenizer(path if path.exists() else hub.tokenizer_folder(name))
