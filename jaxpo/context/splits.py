"""A run's rows by role: read and checked, without those that are too long, and held out only if never trained on."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from jaxpo.context.pretrained import Weights
from jaxpo.context.settings import Inputs, Training
from jaxpo.data import mixes, overlap, rows, screening, sources
from jaxpo.data.sources import Row, Task
from jaxpo.data.store import Store
from jaxpo.data.tokenize import Encoder, RowFormat
from jaxpo.envs import folders
from jaxpo.errors import InputError, require
from jaxpo.rollout.environment import Environment, started
from jaxpo.runs import progress
from jaxpo.runs.workload import TRAINED

ALL_TOKENIZED = 20_000  # rows; a larger split is screened

logger = logging.getLogger("jaxpo")


def training_sources(inputs: Inputs, training: Training) -> dict[str, tuple[str, str]]:
    """The source of each of `train`, `eval` and `test`, and the split it means if it names none."""
    own = sources.held_out_of(inputs.data)
    named = {
        "train": inputs.data,
        "eval": training.eval_data or own.get("validation"),
        "test": training.test_data or own.get("test"),
    }
    splits = {"train": "train", "eval": "validation", "test": "test"}
    found = {role: (source, splits[role]) for role, source in named.items() if source and source != "none"}
    require("train" in found, "--data names no data.")
    require(inputs.eval_size is None or len(found) > 1, "--eval-size needs --eval-data or --test-data.")
    return found


class Splits:
    """
    Attributes:
        rows: All that were read.
        chat: Whether text prompts are a user's message.
        too_long: How many rows of each role were left out for their length.
        trained_on: How many held-out rows of each role are also trained on.
    """

    def __init__(
        self,
        inputs: Inputs,
        row_format: RowFormat,
        environment: Environment | None,
        named: Mapping[str, tuple[str, str]],
        suits_chat: Callable[[str], bool],
        quiet: bool,
    ) -> None:
        """`suits_chat` is asked about the first prompt, if `--chat` is left to the model."""
        self._inputs, self._row_format, self._environment, self._quiet = inputs, row_format, environment, quiet
        self.chat, self.too_long, self.trained_on = inputs.chat, dict[str, int](), dict[str, int]()
        self._digests: dict[str, overlap.Digests] = {}
        self.rows = {role: self._read(role, *source, suits_chat) for role, source in named.items()}

    def counted(self, items: Iterable[progress.Item], activity: str, total: int | None) -> Iterator[progress.Item]:
        return progress.counted(items, activity, total, self._quiet)

    def _read(self, role: str, source: str, split: str, suits_chat: Callable[[str], bool]) -> Store:
        inputs, environment, row_format = self._inputs, self._environment, self._row_format
        columns = rows.parse_columns(inputs.columns)
        parts, counts = mixes.parts_of(source), collections.Counter[str]()
        weights = mixes.weights_of(parts)
        require(role == "train" or not weights, f"{source}: held-out sets take no weights. Each is reported by itself.")
        placed = sources.placed_rows(source, split, folders.rows_in, None if role == "train" else inputs.eval_size)
        counted = self.counted(placed, "Reading rows", None)

        def checked(place: str, row: Row) -> tuple[str, Row]:
            mapping = {} if environment else columns
            if parts:
                counts[row[mixes.COLUMN]] += 1
            if self.chat is None:
                prompt = _own_prompt(rows.adapt(Task(row, place), mapping, False, None).row)
                self.chat = prompt is not None and suits_chat(prompt)
            try:
                row = rows.adapted(row, mapping, self.chat, inputs.system, row_format.prepare)
                row_format.check(row)
            except rows.FAULTS as error:
                rows.raise_at(place, error)
            return place, row

        if environment is None:
            store = Store.compressed(itertools.starmap(checked, counted))
        else:
            mapped = (rows.adapt(task, columns, False, None) for task in sources.as_tasks(counted))
            tasks = (started(environment, task, row_format.player == "expert") for task in mapped)
            store = Store(dataclasses.replace(task, row=checked(task.place, task.row)[1]) for task in tasks)
        store.set_sources(counts, weights)
        return store

    def fitting(self, role: str, inputs: Inputs, row_format: RowFormat, encoder: Encoder, limit: int) -> Store:
        """Nothing is ever truncated. Any row that the template or the tokenizer refuses is found here."""
        tasks, overlong = self.rows[role], []

        def length(id: int) -> int:
            with rows.located(task := tasks[id]):
                return row_format.length(task.row, encoder)

        ids: Collection[int] = range(len(tasks))
        if len(tasks) > ALL_TOKENIZED:
            rest = self.counted(tasks.rest(), "Screening rows", len(tasks))
            ids = [*range(len(tasks.uncompressed)), *screening.in_doubt(rest, encoder, limit, length)]
        for id in self.counted(ids, "Tokenizing rows", len(ids)):
            if (found := length(id)) > limit:
                if inputs.overlong == "error":
                    raise InputError(
                        f"{tasks[id].place}: too long: {row_format.counted} takes {found} tokens, and "
                        f"{'--max-length' if inputs.max_length else 'the limit of the model'} is {limit}. "
                        "Shorten it, or pass --overlong drop."
                    )
                overlong.append(id)
        about = f"{role} rows are longer than {limit} tokens"
        require(len(overlong) < len(tasks), f"All {len(tasks)} {about}, counting {row_format.counted}.")
        if overlong:
            self.too_long[role] = len(overlong)
            logger.warning("%d of %d %s, and are left out.", len(overlong), len(tasks), about)
        return _with_every_source(tasks.without(overlong), f"longer than {limit} tokens")

    def digests(self, role: str) -> overlap.Digests:
        if role not in self._digests:
            counted = self.counted(self.rows[role].rows(), "Comparing rows", len(self.rows[role]))
            self._digests[role] = overlap.digests(counted, self._environment is not None)
        return self._digests[role]

    @property
    def training_digests(self) -> overlap.Digests:
        return self.digests("train") if "train" in self.rows else overlap.Digests()

    def held_out(self, data: Mapping[str, Store], start: Weights) -> dict[str, Store]:
        """The data without held-out rows that this run, or one that it starts from, trains on.

        A role with no other rows stays whole, and in a run is renamed.
        """
        kept = dict(data)
        for role in data:
            if role == "train":
                continue
            is_seen = self._seen(role, start)
            tasks, seen = data[role], np.intersect1d(np.flatnonzero(is_seen), data[role].ids).tolist()
            if not seen:
                continue
            self.trained_on[role] = len(seen)
            about = f"{len(seen)} of {len(tasks)} {role} rows, from {self.rows[role][seen[0]].place}, are trained on"
            if "train" in data and start.record:
                about += " here or in the run that --model names"
            if len(seen) < len(tasks):
                logger.warning("%s, so they are left out.", about)
                kept[role] = _with_every_source(tasks.without(seen), "trained on, so none is held out")
            elif "train" in data:
                logger.warning("%s, so nothing is held out. Their figures are logged as %s%s/.", about, TRAINED, role)
                kept[TRAINED + role] = kept.pop(role)
            else:
                logger.warning("%s, so these figures are not held out.", about)
        return kept

    def _seen(self, role: str, start: Weights) -> np.ndarray:
        by_prompt = self._row_format.player == "policy" and self._environment is None
        seen = self.training_digests.joined(start.trained()).holds(self.digests(role), by_prompt)
        if start.record is None:
            return seen
        # A run of release 0.1 has only this digest of its rows.
        return seen | (start.record["fingerprints"]["train"] == self.rows[role].fingerprint)

    def digests_of_held_out(self, data: Mapping[str, Store]) -> dict[str, str]:
        """Of the prompts that remain in `eval` and in `test`."""
        found = {}
        for role in ("eval", "test"):
            if role in data:
                prompts = self.digests(role).prompts[list(data[role].ids)]
                found[role] = hashlib.sha256(np.sort(prompts).tobytes()).hexdigest()[:16]
        return found


def _with_every_source(tasks: Store, cause: str) -> Store:
    for name, own in tasks.by_source().items():
        require(len(own), f"All the rows of the source {name} are {cause}.")
    return tasks


def _own_prompt(row: Row) -> str | None:
    """Empty for messages. Plain text has none, and nor have pairs of whole texts."""
    if isinstance(row.get("prompt"), str):
        return row["prompt"]
    return "" if any(isinstance(row.get(name), list) for name in ("prompt", "messages", "chosen")) else None
