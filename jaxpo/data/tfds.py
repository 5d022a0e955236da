"""Rows from tensorflow-datasets, without TensorFlow."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from jaxpo.data.formats import as_json
from jaxpo.errors import InputError, first_line, missing_extra

EXTRA, PACKAGE = "tfds", "tensorflow_datasets"
# TFDS stops registering its builders at the first group with a missing dependency, which hides these later ones.
_TEXT_GROUPS = ("question_answering", "summarization", "text", "text_simplification", "translate")


def read(name: str, split: str) -> Iterator[Any]:
    """The rows of a split, from `TFDS_DATA_DIR`; TFDS downloads and prepares the data set if it is not there."""
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
    except ImportError as error:
        raise missing_extra("A tfds: source", EXTRA) from error
    for group in _TEXT_GROUPS:
        with contextlib.suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{group}")
    try:
        # Community builders are listed in a cloud bucket, even for a misspelt name, and are code from elsewhere.
        with (
            visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]),
            contextlib.redirect_stdout(sys.stderr),
        ):
            offline = {"download_config": tfds.download.DownloadConfig(try_download_gcs=False)}
            source = tfds.data_source(name, split=split, download_and_prepare_kwargs=offline)
        yield from (as_json(source[index]) for index in range(len(source)))
    except Exception as error:  # TFDS raises many types for an unknown name or split, or a failed download
        reason = first_line(error)
        raise InputError(f"tfds:{name}@{split} cannot be read: {type(error).__name__}: {reason}") from error
