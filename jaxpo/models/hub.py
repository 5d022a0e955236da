"""Find a Hugging Face model's files, in a folder or on the hub."""

import contextlib
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from jaxpo.errors import InputError, first_line, require
from jaxpo.models.weights import INDEX_FILE, SINGLE_FILE, weight_files

# Settings and tokenizer come first, so that an unusable model or data file is refused before the weights download.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    "*.model",
]
WEIGHT_FILES = ["model*.safetensors", INDEX_FILE]


def download(name: str, patterns: list[str], revision: str | None = None, option: str = "The model") -> Path:
    """The cache folder, named after its commit, that holds these files of a hub model."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    looks_local = not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or ("/" in name and Path(name).parent.is_dir())
    require(not looks_local, f"{option} {name}: there is no such folder.")
    try:
        is_long = patterns is WEIGHT_FILES and not any(
            isinstance(try_to_load_from_cache(name, f, revision=revision), str) for f in (SINGLE_FILE, INDEX_FILE)
        )
        with contextlib.nullcontext() if is_long else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client's network errors share no base class
        reason = first_line(error)
        raise InputError(
            f"{option} {name} is not a folder, and the hub did not supply it ({type(error).__name__}: {reason})"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path.parent} has no {path.name}.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} does not hold a JSON object.")
    return content


def folder_fingerprint(folder: Path) -> str:
    """A digest of the config and of 64 stretches of each weight file; hashing all of a large model takes minutes."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in weight_files(folder):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, size // 64 + 1):
                file.seek(offset)
                digest.update(file.read(2**16))
    return digest.hexdigest()[:16]
