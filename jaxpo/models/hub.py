"""Find a Hugging Face model's files, in a folder or on the hub."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any

from jaxpo.errors import InputError, first_line, require

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# Files are asked for by name, as transformers does, because a mirror may not list a repository.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "jaxpo_tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>[\w./-]+))?")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One commit of a hub repository.

    Attributes:
        revision: The branch, tag or commit that was asked for.
        label: How messages name it.
        folder: Its folder in the hub's cache.
        unreachable: Why the hub did not supply it, if it did not. Files then come from the cache alone.
    """

    repository: str
    revision: str | None
    label: str
    folder: Path
    unreachable: str | None

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, file: str) -> bool:
        """Put the file in `folder`, if the commit has it."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        # First by the name that was given, which is all that some mirrors know. But that may have moved on since.
        for is_retry, revision in enumerate((self.revision, self.commit)):
            if self.unreachable or try_to_load_from_cache(self.repository, file, revision=self.commit) is not None:
                break
            try:
                hf_hub_download(self.repository, file, revision=revision)
            except Exception as error:  # the client's network errors share no base class
                if _status(error) not in (_REFUSED if is_retry else [HTTPStatus.NOT_FOUND]):
                    raise InputError(f"{self.label}: the hub did not supply {file} ({_reason(error)}).") from error
        return (self.folder / file).is_file()

    def with_tokenizer(self) -> Path:
        """The folder, with all but the weights, which wait until the config and the data have been checked."""
        from huggingface_hub.utils import disable_progress_bars

        with disable_progress_bars(), ThreadPoolExecutor() as pool:  # most of the time is spent waiting for answers
            list(pool.map(self.fetch, ("generation_config.json", CONFIG_FILE, *TOKENIZER_FILES)))
        return self.folder

    def with_weights(self) -> Path:
        if self.fetch(SINGLE_FILE):
            return self.folder
        files = indexed_files(self.folder) if self.fetch(INDEX_FILE) else [SINGLE_FILE]
        for file in files:
            if not self.fetch(file):
                why = "the repository has no such file. Weights are read from safetensors files only."
                if self.unreachable is not None:
                    why = f"it is not in the cache, and {self.unreachable}"
                raise InputError(f"{self.label} needs {file}, but {why}")
        return self.folder


def open_snapshot(name: str, option: str = "The model", marks: Sequence[str] = (CONFIG_FILE,)) -> Snapshot:
    """`name` is REPOSITORY or REPOSITORY@REVISION. It must have one of the files in `marks`, which is downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    match, label = _NAME.fullmatch(name), f"{option} {name}"
    if match is None or ("/" in match["repository"] and Path(match["repository"]).parent.is_dir()):
        raise InputError(f"{label}: there is no such folder.")
    repository, revision = match["repository"], match["revision"]
    for file in marks:
        try:
            # A download falls back on the cache in silence, so this asks first whether the hub answers at all.
            get_hf_file_metadata(hf_hub_url(repository, file, revision=revision))
            with disable_progress_bars():
                path = hf_hub_download(repository, file, revision=revision)
            return Snapshot(repository, revision, label, Path(path).parent, None)
        except Exception as error:
            failure, why = error, _explained(error, repository, revision, marks[0])
            with contextlib.suppress(ValueError):  # a name that the hub's rules forbid
                if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
                    return Snapshot(repository, revision, label, Path(cached).parent, why)
    raise InputError(f"{label} is not a folder, and {why}") from failure


def tokenizer_folder(name: str) -> Path:
    return open_snapshot(name, "--tokenizer", ("tokenizer_config.json", "tokenizer.json", CONFIG_FILE)).with_tokenizer()


def _explained(error: Exception, repository: str, revision: str | None, file: str) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated on the hub. Ask for access at https://huggingface.co/{repository}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no revision {revision} of it."
    if isinstance(error, errors.EntryNotFoundError) and _status(error) == HTTPStatus.NOT_FOUND:
        return f"its repository on the hub has no {file}."
    if _status(error) in _REFUSED or isinstance(error, errors.HFValidationError):
        return f"the hub has no such model for you. Check the name; if the model is private or gated, {log_in}."
    return f"the hub cannot be reached ({_reason(error)})."


def _status(error: BaseException | None) -> int | None:
    """The hub's answer, also where the client has wrapped it in an error of its own."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)[:200]}"


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path.parent} has no {path.name}.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} does not hold a JSON object.")
    return content


def indexed_files(folder: Path) -> list[str]:
    try:
        return sorted(set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / INDEX_FILE} is not a safetensors index: {error!r}") from error


def weight_files(folder: Path) -> list[Path]:
    is_sharded = not (folder / SINGLE_FILE).exists() and (folder / INDEX_FILE).exists()
    names = indexed_files(folder) if is_sharded else [SINGLE_FILE]
    for name in names:
        require((folder / name).is_file(), f"{folder} has no {name}. Weights are read from safetensors files only.")
    return [folder / name for name in names]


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
