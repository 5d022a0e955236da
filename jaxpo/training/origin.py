"""What `--model` names: `tiny`, a Hugging Face folder, a hub model or an earlier run."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxpo.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from jaxpo.errors import require
from jaxpo.models import hub
from jaxpo.models.config import DecoderConfig, read_config, tiny_settings
from jaxpo.models.decoder import Architecture, Params
from jaxpo.models.weights import read_weights
from jaxpo.training import checkpoint, folder


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model whose weights have not been read, or even downloaded."""

    settings: dict[str, Any]  # its config.json
    generation: dict[str, Any]  # its generation_config.json
    config: DecoderConfig
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]
    fingerprint: str
    load: Callable[[Architecture], Params]

    def describe(self, target: Path, dtype: str = "float32") -> None:
        """Write the Hugging Face files of this model, all but the weights."""
        stop_ids = list(self.stop_ids) if len(self.stop_ids) > 1 else self.stop_ids[0]
        settings = self.settings | {"dtype": dtype, "torch_dtype": dtype, "eos_token_id": stop_ids}
        generation = {key: value for key, value in self.generation.items() if key != "_from_model_config"}
        (target / "config.json").write_text(json.dumps(settings, indent=2))
        (target / "generation_config.json").write_text(json.dumps(generation | {"eos_token_id": stop_ids}, indent=2))
        self.tokenizer.save(target)


def open_origin(name: str, tokenizer_name: str | None = None, stop_ids: Sequence[int] = (), seed: int = 0) -> Origin:
    tokenizer = None if tokenizer_name is None else _named_tokenizer(tokenizer_name)
    generation: dict[str, Any] = {}
    load: Callable[[Architecture], Params]
    if name == "tiny":
        tokenizer = tokenizer or ByteTokenizer()
        settings = tiny_settings(tokenizer.vocab_size) | {"bos_token_id": None}
        config, fingerprint = read_config(settings, name), "tiny"

        def load(architecture: Architecture) -> Params:
            return architecture.random_params(jax.random.key(seed))
    else:
        files, identify, load = _locate(name)
        settings = hub.read_json(files / "config.json")
        config, fingerprint = read_config(settings, name), identify()
        tokenizer = tokenizer or load_tokenizer(files)
        if (files / "generation_config.json").exists():
            generation = hub.read_json(files / "generation_config.json")

    require(
        tokenizer.vocab_size <= config.vocab_size,
        f"The tokenizer has {tokenizer.vocab_size} tokens, but the model {name} has only {config.vocab_size}.",
    )
    listed = (tokenizer.eos_id, generation.get("eos_token_id"), settings.get("eos_token_id"), list(stop_ids))
    stops = tuple(
        dict.fromkeys(i for ids in listed if ids is not None for i in (ids if isinstance(ids, list) else [ids]))
    )
    require(stops, f"The model {name} has no end-of-sequence token. Name one with --stop-ids.")
    for stop in stops:
        require(0 <= stop < config.vocab_size, f"The stop id {stop} is outside the vocabulary of {config.vocab_size}.")
    return Origin(settings, generation, config, tokenizer, stops, fingerprint, load)


def _locate(name: str) -> tuple[Path, Callable[[], str], Callable[[Architecture], Params]]:
    """The folder with the model's small files, and how to fingerprint and to load its weights."""
    path = Path(name).expanduser()
    if folder.is_run(path):
        record, steps = folder.read_record(path), checkpoint.saved_steps(path)
        require(steps, f"The run {name} has no checkpoint yet.")
        return (
            path / folder.MODEL,
            lambda: f"{folder.run_identity(record)}@{steps[-1]}",
            lambda architecture: checkpoint.restore_params(path, steps[-1], architecture.abstract_params()),
        )
    if path.exists():
        require(path.is_dir(), f"--model {name} is a file. Give the folder that holds config.json and the weights.")
        return path, lambda: hub.folder_fingerprint(path), lambda target: read_weights(path, target.abstract_params())
    snapshot = hub.download(name, hub.SMALL_FILES)

    def load(architecture: Architecture) -> Params:
        return read_weights(hub.download(name, hub.WEIGHT_FILES, snapshot.name), architecture.abstract_params())

    return snapshot, lambda: snapshot.name, load


def _named_tokenizer(name: str) -> Tokenizer:
    if name == "byte":
        return ByteTokenizer()
    path = Path(name).expanduser()
    if folder.is_run(path):
        path /= folder.MODEL
    require(path.exists() or path.suffix != ".model", f"--tokenizer {name}: there is no such file.")
    return load_tokenizer(path if path.exists() else hub.download(name, hub.SMALL_FILES, option="--tokenizer"))
