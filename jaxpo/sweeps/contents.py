"""Digests of the files and models that arguments name."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxpo.commands.options import BUILT_IN
from jaxpo.data import benchmarks, mixes
from jaxpo.envs import folders
from jaxpo.errors import Unavailable
from jaxpo.identity import files
from jaxpo.methods.recipes import RECIPES
from jaxpo.models import hub, peft
from jaxpo.rewards.scoring import split_prefix
from jaxpo.rollout.environment import build
from jaxpo.runs import checkpoint, folder, kept
from jaxpo.runs.record import run_identity
from jaxpo.usercode import Function, unwrap

_NEVER_PATHS = {"", "tiny", *RECIPES, *(name for functions in BUILT_IN.values() for name in functions)}
_OF_A_MODEL = (
    hub.CONFIG_FILE,
    peft.CONFIG_FILE,
    "generation_config.json",
    *hub.TOKENIZER_FILES,
    "*.safetensors",
    "*.model",
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def is_model(value: Any, directory: Path) -> bool:
    """Whether an argument of any name, such as a judge, names a model on the hub or in a folder."""
    if not isinstance(value, str) or len(value) > 255:
        return False
    path = directory / Path(value).expanduser() if value.startswith("~/") else directory / value
    is_on_the_hub = _HUB_NAME.fullmatch(value) and not path.parent.exists()
    return bool(is_on_the_hub or (value and (path / hub.CONFIG_FILE).is_file()))


def names_in(values: Iterable[Any]) -> list[str]:
    """The texts among these arguments that may name something on the disk."""
    texts = [
        item for value in values for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
    parts = (part for text in texts for part in (text, *text.split(","), *text.split(" + ")))
    names = {split_prefix(part.strip())[2] for part in parts}
    names |= {name.partition("=")[2] for name in names if not Path(name[:255]).exists()}  # of a weighted source
    return sorted(name for name in names - _NEVER_PATHS if not benchmarks.is_benchmark(name))


def contents_of(values: Iterable[Any]) -> dict[str, str]:
    values = list(values)
    return {name: digest for name in (*names_in(values), *_benchmarks_in(values)) if (digest := content_of(name))}


def _benchmarks_in(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str) and benchmarks.PREFIX in value:
            sources = [part.source for part in mixes.parts_of(value)] or [value]
            yield from map(str, filter(benchmarks.is_benchmark, sources))


def of_environment(function: Function | None) -> dict[str, str]:
    """A benchmark's environment may read files that no argument names, such as a shop's products."""
    if function is None or unwrap(function)[0] not in benchmarks.table("ENVIRONMENTS").values():
        return {}
    own, settings = unwrap(function)
    try:
        paths = benchmarks.files_asked_for((own, repr(settings)), lambda: build(function))
    except Unavailable:  # the rehearsal reports it
        return {}
    return {"the environment": benchmarks.digest_of_paths(paths)}


def content_of(name: str) -> str | None:
    if benchmarks.is_benchmark(name):
        return benchmarks.digest_of_source(name)
    # Most text is no path at all; whoever reads a real one says what is wrong with it.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        path = Path(name).expanduser()
        if not path.exists() and (whole := Path(name.partition("@")[0]).expanduser()).is_file():
            path = whole  # a part of a file of demonstrations
        if path.is_file():
            return files.digest(path)
        if folder.is_run(path):
            return f"{run_identity(folder.read_record(path))}@{checkpoint.saved_steps(path)[-1:]}"
        if (at := kept.locate(name)).step is not None:
            return f"{run_identity(folder.read_record(at.path))}@{[at.step]}"
        held = {file for pattern in _OF_A_MODEL for file in path.glob(pattern)}
        if name.strip("./~") and (held := held or set(folders.files_in(path))):
            return hashlib.sha256("".join(map(files.digest, sorted(held))).encode()).hexdigest()[:16]
    return None
