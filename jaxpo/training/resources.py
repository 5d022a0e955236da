"""What a run works with, each part loaded when first used.

A part is built only after the cheaper ones that could fail: rows, then the tokenizer, then lengths, then weights.
"""

import functools
import logging
from collections.abc import Mapping

from jaxpo import platform
from jaxpo.data import rows, sources
from jaxpo.data.encoding import Encoder, RowFormat
from jaxpo.data.sources import Task
from jaxpo.errors import InputError, require
from jaxpo.mesh import parse_mesh
from jaxpo.models.config import mesh_for
from jaxpo.models.decoder import Architecture, Model, Params
from jaxpo.training.origin import Origin, open_origin
from jaxpo.training.settings import Inputs, Training

logger = logging.getLogger("jaxpo")


def training_sources(inputs: Inputs, training: Training) -> dict[str, tuple[str, str]]:
    """The source of each of `train`, `eval` and `test`, and the split it means if it names none."""
    own = inputs.data.partition("@")[0] if sources.is_built_in(inputs.data) else None
    named = {"train": inputs.data, "eval": training.eval_data or own, "test": training.test_data or own}
    splits = {"train": "train", "eval": "validation", "test": "test"}
    found = {role: (source, splits[role]) for role, source in named.items() if source and source != "none"}
    require("train" in found, "--data names no data.")
    require(inputs.eval_size is None or len(found) > 1, "--eval-size needs --eval-data or --test-data.")
    return found


class Resources:
    def __init__(
        self, inputs: Inputs, training: Training, row_format: RowFormat, named: Mapping[str, tuple[str, str]]
    ) -> None:
        platform.enable_compile_cache()
        if inputs.mesh is not None:
            parse_mesh(inputs.mesh)
        self.inputs, self.training, self._row_format = inputs, training, row_format
        self.dtype = inputs.dtype or platform.fast_dtype()
        self.dropped: dict[str, int] = {}
        self.rows = {role: self._read(role, *source) for role, source in named.items()}

    def _read(self, role: str, source: str, split: str) -> list[Task]:
        inputs = self.inputs
        columns = rows.parse_columns(inputs.columns)
        tasks = sources.read_source(source, split)[: None if role == "train" else inputs.eval_size]
        tasks = [rows.adapt(task, columns, inputs.chat, inputs.system) for task in tasks]
        for task in tasks:
            with rows.located(task):
                self._row_format.check(task.row)
        return tasks

    @functools.cached_property
    def origin(self) -> Origin:
        return open_origin(self.inputs.model, self.inputs.tokenizer, self.inputs.stop_ids, self.inputs.seed)

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.origin.tokenizer, self.origin.stop_ids)

    @functools.cached_property
    def architecture(self) -> Architecture:
        config = self.origin.config
        return Architecture(config, self.dtype, mesh_for(config, self.inputs.mesh), self.origin.stop_ids)

    @functools.cached_property
    def max_length(self) -> int:
        most = self.origin.config.max_position_embeddings
        limit = self.inputs.max_length or most
        require(limit <= most, f"--max-length {limit} is above the model's limit of {most}.")
        return limit

    @functools.cached_property
    def data(self) -> dict[str, list[Task]]:
        """The rows that fit. Nothing is ever truncated."""
        data = {}
        for role, tasks in self.rows.items():
            data[role] = [task for task in tasks if self._fits(task)]
            about = f"{role} rows are longer than {self.max_length} tokens"
            require(data[role], f"All {len(tasks)} {about}, counting {self._row_format.counted}.")
            if dropped := len(tasks) - len(data[role]):
                self.dropped[role] = dropped
                logger.warning("%d of %d %s, and are left out.", dropped, len(tasks), about)
        return data

    def _fits(self, task: Task) -> bool:
        encoder, limit = self.encoder, self.max_length
        with rows.located(task):
            length = self._row_format.length(task.row, encoder)
            if length > limit and self.inputs.overlong == "error":
                raise InputError(
                    f"too long: {self._row_format.counted} takes {length} tokens, and "
                    f"{'--max-length' if self.inputs.max_length else 'the limit of the model'} is {limit}. "
                    "Shorten it, or pass --overlong drop."
                )
        return length <= limit

    def load_params(self) -> Params:
        """A new float32 copy of the starting weights."""
        architecture, _ = self.architecture, self.data
        return self.origin.load(architecture)

    @functools.cached_property
    def reference(self) -> Model:
        """The starting model, frozen. After a resume it is still the one that the run started from."""
        return Model(self.architecture, self.architecture.for_inference(self.load_params()))
