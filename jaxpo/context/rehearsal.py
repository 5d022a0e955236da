"""Set-ups that go through a run's start only as far as is cheap, so that a sweep finds its mistakes first."""

import functools
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from jaxpo.context.pretrained import Head, Pretrained
from jaxpo.context.setup import Setup
from jaxpo.data.mixes import parts_of
from jaxpo.data.sources import library_of
from jaxpo.errors import missing_extra
from jaxpo.runs.procedure import EndOfRehearsal


class Weightless(Setup):
    """Ends where weights would load."""

    def load_params(self, for_inference: bool = False) -> NoReturn:
        self.architecture, self.data  # noqa: B018
        raise EndOfRehearsal

    def other(self, model: str, head: Head | None = None) -> NoReturn:
        super().other(model, head)
        raise EndOfRehearsal


class Offline(Weightless):
    """Also ends where anything would be downloaded."""

    def _suits_chat(self, prompt: str) -> bool:
        """A hub model is taken to have a template, so that the rows are still checked."""
        return not _are_local(self.inputs.model, self.inputs.tokenizer) or super()._suits_chat(prompt)

    @functools.cached_property
    def pretrained(self) -> Pretrained:
        if not _are_local(self.inputs.model, self.inputs.tokenizer):
            raise EndOfRehearsal
        return super().pretrained

    def other(self, model: str, head: Head | None = None) -> NoReturn:
        if not _are_local(model):
            raise EndOfRehearsal
        super().other(model, head)


def end_before_downloading(sources: Iterable[str]) -> None:
    every = [own for source in sources for own in [part.source for part in parts_of(source)] or [source]]
    for source in every:
        if (library := library_of(source)) is not None:
            if importlib.util.find_spec(library.PACKAGE) is None:
                raise missing_extra(source, library.EXTRA)
            raise EndOfRehearsal


def _are_local(*names: str | None) -> bool:
    files = (
        re.sub(r"(@(\d+|best)|(?<=\.py):\w+)$", "", name)
        for name in names
        if name not in (None, "tiny", "byte") and name
    )
    return all(Path(file).expanduser().exists() for file in files)
