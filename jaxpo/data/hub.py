"""Rows from the Hugging Face Hub, through `datasets`, which runs no code from a data set."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from jaxpo.data.formats import as_json
from jaxpo.errors import InputError, missing_extra

EXTRA, PACKAGE = "hf", "datasets"


def read(name: str, split: str) -> Iterator[Any]:
    """The rows of `NAME` or `NAME:CONFIG`."""
    try:
        import datasets
    except ImportError as error:
        raise missing_extra("An hf: source", EXTRA) from error
    path, _, config = name.partition(":")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            rows = datasets.load_dataset(path, config or None, split=split)
        for batch in rows.iter(1024):
            yield from (as_json(dict(zip(batch, cells, strict=True))) for cells in zip(*batch.values(), strict=True))
    except Exception as error:  # it raises many types for an unknown name or split, or a failed download
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"hf:{name}@{split} cannot be read: {type(error).__name__}: {reason}") from error
