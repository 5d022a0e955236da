"""Which of a sweep folder's runs a point may take as its own, and what a new run takes over from the others."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jaxpo.data.tokenizers import load_tokenizer
from jaxpo.errors import InputError
from jaxpo.identity import source
from jaxpo.identity.parts import Identity
from jaxpo.models.hub import read_json
from jaxpo.runs import changes, folder
from jaxpo.runs.migrations import is_from_first_release
from jaxpo.runs.record import Record
from jaxpo.sweeps import record
from jaxpo.sweeps.contents import contents_of

_ADOPTED = "adopted.json"  # for each name that release 0.1 gave, the name and the code that it stands for


class Folders:
    def __init__(self, sweep: Path) -> None:
        self._sweep = sweep
        self._records = dict(_records_in(sweep))
        self._taken: dict[str, dict[str, str]] = {}  # by the points of this plan
        self.adopted: dict[str, str] = read_json(sweep / _ADOPTED) if (sweep / _ADOPTED).exists() else {}

    def stem_for(self, stem: str, identity: Identity, first_name: Callable[[], str]) -> str:
        """`stem` follows from all that is known beforehand, but only a run shows which files the code reads."""
        if any(map(is_from_first_release, self._records.values())) or self.adopted:
            whole = f"{stem} {_digest_with_named_files(identity)}"
            earlier = next((old for old, new in self.adopted.items() if new == whole), None) or first_name()
            runs = self._runs_of(earlier)
            is_first = self._has_first_release(earlier) and earlier not in self.adopted
            is_same = self.adopted.get(earlier) == whole or (is_first and all(map(_has_same_tokenizer, runs)))
            if is_same and not self._is_stale(earlier, identity):
                self.adopted[earlier] = whole
                return earlier
        stems = (stem if number == 1 else f"{stem}v{number}" for number in itertools.count(1))
        usable = (own for own in stems if self._is_free(own) and not self._is_stale(own, identity))
        return next(own for own in usable if self._taken.setdefault(own, identity.parts) == identity.parts)

    def _is_free(self, stem: str) -> bool:
        """Without code, both releases give the same name, but its runs are then taken only if they were adopted."""
        return stem not in self.adopted and not self._has_first_release(stem)

    def _has_first_release(self, stem: str) -> bool:
        return any(is_from_first_release(self._records[run]) for run in self._runs_of(stem))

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


def peers_of(sweep: Path, name: str) -> list[Record]:
    """The other runs' records, those of the same point first. These also settle `--chat`."""
    peers, stem = [], stem_of(name)
    for run, own in _records_in(sweep):
        is_same_point = stem_of(run.name) == stem
        peers.append((not is_same_point, own | {"defaulted": ["dtype", "chat"]} if is_same_point else own))
    return [own for _, own in sorted(peers, key=lambda peer: peer[0])]


def _records_in(sweep: Path) -> Iterator[tuple[Path, Record]]:
    for kind in (record.RUNS, record.WARM_STARTS):
        for path in sorted((sweep / kind).glob(f"*/{folder.CONFIG}"), key=str):
            if (own := _record_with(path.parent, path.read_bytes())) is not None:
                yield path.parent, own


@functools.lru_cache(maxsize=4096)
def _record_with(run: Path, content: bytes) -> Record | None:
    """Every run reads the records of all the others."""
    return folder.read_record(run) if folder.is_run(run) else None


def _digest_with_named_files(identity: Identity) -> str:
    """Release 0.1 did not record which files the code reads, so those that it names stand in for them."""
    codes = (code for function in identity.functions for code in source.within(function.__code__))
    named = contents_of(text for code in codes for text in code.co_consts if isinstance(text, str) and "." in text)
    return hashlib.sha256(json.dumps([identity.parts, named], sort_keys=True).encode()).hexdigest()[:16]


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
