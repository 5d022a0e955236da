"""Which of a sweep folder's runs a point may take as its own, and what a new run takes over from the others."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpo.data.tokenizers import load_tokenizer
from jaxpo.errors import InputError
from jaxpo.identity.parts import Identity
from jaxpo.models.hub import read_json
from jaxpo.sweeps import record
from jaxpo.training import changes, folder

_ADOPTED = "adopted.json"  # for each name that release 0.1 gave, the one that it stands for


class Folders:
    def __init__(self, sweep: Path) -> None:
        self._sweep = sweep
        self._records = dict(_records_in(sweep))
        self.adopted: dict[str, str] = read_json(sweep / _ADOPTED) if (sweep / _ADOPTED).exists() else {}

    def stem_for(self, stem: str, identity: Identity, first_name: Callable[[], str]) -> str:
        """`stem` follows from all that is known beforehand, but only a run shows which files the code reads."""
        if any("identity" not in one for one in self._records.values()) or self.adopted:
            earlier = next((old for old, new in self.adopted.items() if new == stem), None) or first_name()
            runs = self._runs_of(earlier)
            is_free = self.adopted.get(earlier) == stem or (
                earlier not in self.adopted and all(map(_has_same_tokenizer, runs))
            )
            if runs and is_free and not self._is_stale(earlier, identity):
                self.adopted[earlier] = stem
                return earlier
        stems = (stem + f"v{number}" * (number > 1) for number in itertools.count(1))
        return next(own for own in stems if not self._is_stale(own, identity))

    def _runs_of(self, stem: str) -> list[Path]:
        return [run for run in self._records if stem_of(run.name) == stem]

    def _is_stale(self, stem: str, identity: Identity) -> bool:
        return any(changes.of_code(self._records[run], identity) for run in self._runs_of(stem))


def stem_of(name: str) -> str:
    stem, _, end = Path(name).name.rpartition("-")
    return stem if end.startswith(("seed", "each")) else Path(name).name


def write_adopted(sweep: Path, adopted: Mapping[str, str]) -> None:
    if adopted:
        folder.write_atomically(sweep / _ADOPTED, json.dumps(adopted, indent=1))


def peers_of(sweep: Path, name: str) -> list[dict[str, Any]]:
    """The other runs' records, those of the same point first. These also settle `--chat`."""
    peers = []
    for run, own in _records_in(sweep):
        is_same_point = stem_of(run.name) == stem_of(name)
        own["defaulted"] = ["dtype", "chat"] if is_same_point else own.get("defaulted", [])
        peers.append((not is_same_point, own))
    return [own for _, own in sorted(peers, key=lambda peer: peer[0])]


def _records_in(sweep: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for run in sorted(run for kind in (record.RUNS, record.WARM_STARTS) for run in (sweep / kind).glob("*")):
        if folder.is_run(run):
            yield run, folder.read_record(run)


def _has_same_tokenizer(run: Path) -> bool:
    """As its own copy, if it came from a folder. The names of release 0.1 did not cover that."""
    arguments = folder.read_record(run)["arguments"]
    source = Path(arguments.get("tokenizer") or str(arguments["model"])).expanduser()
    if not source.is_dir() or folder.is_run(source):
        return True
    with contextlib.suppress(InputError):
        kept, current = (
            (one.template, sorted(one.pieces())) for one in map(load_tokenizer, (run / folder.MODEL, source))
        )
        return kept == current
    return True
