"""GSM8K as it is published, both as a file and through TFDS."""

import importlib.util
import json
import sys

import pytest

from jaxpo import InputError
from jaxpo.data.sources import read_source
from jaxpo.rewards import final_number
from tests import helpers

pytestmark = pytest.mark.integration

OPTIONS = {"columns": "prompt=question", "reward": "final_number", "steps": 2, "eval_size": 2}


@pytest.fixture
def prepared(gsm8k, tmp_path, monkeypatch):
    """TFDS's own builder, run on the local files instead of a download."""
    tfds = pytest.importorskip("tensorflow_datasets")
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "prepared"))
    files = {split: gsm8k / f"{split}.jsonl" for split in ("train", "test")}
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda self, urls: files)


def test_final_number_reads_every_published_answer(gsm8k):
    for task in read_source(str(gsm8k / "train.jsonl")) + read_source(str(gsm8k / "test.jsonl")):
        answer = task.row["answer"]
        number = int(answer.split("#### ")[1].replace(",", ""))
        assert final_number(f"So it is {number}.", answer) == 1 and final_number(f"{number + 1}", answer) == 0


@pytest.mark.slow
def test_the_file_and_tfds_hold_the_same_rows_and_both_train(gsm8k, prepared, tmp_path):
    published = [json.loads(line) for line in (gsm8k / "train.jsonl").read_text().splitlines()]
    found = [task.row for task in read_source("tfds:gsm8k")]
    assert sorted((r["question"], r["answer"]) for r in found) == sorted(
        (r["question"], r["answer"]) for r in published
    )
    assert importlib.util.find_spec("tensorflow") or "tensorflow" not in sys.modules
    for source in ("tfds:gsm8k@dev", "tfds:gsm9k"):
        with pytest.raises(InputError, match=f"{source}.* cannot be read"):
            read_source(source)

    sources = {"file": (gsm8k / "train.jsonl", gsm8k / "test.jsonl"), "tfds": ("tfds:gsm8k", "tfds:gsm8k@test")}
    for name, (data, held_out) in sources.items():
        run = helpers.train("grpo", data, tmp_path / name, eval_data=held_out, **OPTIONS | {"steps": 1})
        assert list(run.curve("reward")) == [1] and list(run.curve("eval/reward")) == [0, 1]
        assert {s["prompt"] for s in run.samples if s["split"] == "train"} <= {row["question"] for row in published}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "tfds"])
def test_the_real_model_takes_steps_on_it(gsm8k, prepared, smol, tmp_path, source):
    data = gsm8k / "train.jsonl" if source == "file" else "tfds:gsm8k"
    options = OPTIONS | {"model": smol, "chat": True, "max_new_tokens": 96, "lr": 1e-6, "eval_size": None, "steps": 3}
    options["micro_batch_size"] = 8  # so that the update makes a pass of its own, to compare with the sampler's
    run = helpers.train(
        "grpo", data, tmp_path / "run", **options | {"reward": "final_number,0.1*tests/helpers.py:vowels"}
    )
    assert all(0 < norm < 100 for norm in run.curve("grad_norm").values())
    assert max(run.curve("sampler_gap").values()) < 1e-4 and len(run.curve("reward/final_number")) == 3
