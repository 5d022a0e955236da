"""`jaxpo plan` without a compiler for the machine, and the programs lowered for machines that are not here."""

import json
import re
import shlex
from pathlib import Path

import pytest

from jaxpo.cli import main
from jaxpo.models.families import read_config
from jaxpo.planning.plan import Question, programs_for
from jaxpo.planning.topology import Topology
from tests import helpers

QWEN = Path(__file__).parent.parent / "qwen3-8b.json"
QWEN_PARAMETERS = 8_190_735_360  # as its model card counts them


def plan(capsys, **options):
    status = main(["plan", "--estimate", *helpers.flags({"model": QWEN} | options)])
    output = capsys.readouterr()
    return status, output.out + output.err


def gib(text, label):
    return float(re.search(rf"{label}.* ([\d.]+)$", text, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("options", "bytes_per_parameter"), [({}, 12), ({"optimizer": "sgd"}, 4), ({"reference": True}, 14)]
)
def test_what_a_device_holds_is_its_share_of_the_weights_and_moments(capsys, options, bytes_per_parameter):
    status, text = plan(capsys, topology="h100:8", **options)
    assert status == 0 and "This is an estimate" in text and "8,191M parameters" in text
    assert gib(text, "Weights") == pytest.approx(QWEN_PARAMETERS * bytes_per_parameter / 8 / 2**30, abs=0.02)


@pytest.mark.parametrize(("bits", "bytes_per_weight"), [(8, 1 + 4 / 64), (4, 0.5 + 4 / 64)])
def test_8b_fits_a_24_gb_card_on_a_quantized_base(capsys, bits, bytes_per_weight):
    status, text = plan(capsys, topology="rtx4090:1", lora_rank=16, lora_base_bits=bits)
    embeddings, adapter = 2 * 151_936 * 4096, 43_646_976  # the second as PEFT counts it
    held = 2 * embeddings + bytes_per_weight * (QWEN_PARAMETERS - embeddings) + 12 * adapter
    assert status == 0 and gib(text, "Weights") == pytest.approx(held / 2**30, abs=0.02)


def test_it_says_when_nothing_fits_and_when_other_flags_would(capsys):
    status, text = plan(capsys, topology="h100:1")
    assert status == 1 and "Nor would another mesh" in text and "--lora-rank" in text
    assert plan(capsys, topology="h100:1", lora_rank=16)[0] == 0
    status, text = plan(capsys, topology="v5e:4x8", mesh="fsdp=32")
    assert status == 1 and gib(text, "Peak in sampling") > 2 * QWEN_PARAMETERS / 2**30
    advice = shlex.split(text.partition("this would: ")[2])
    assert main(["plan", "--estimate", "--model", str(QWEN), "--topology", "v5e:4x8", *advice]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "v5:4x4"}, "The chips are"),
        ({"topology": "v5e:16"}, "as in v5e:4x4"),
        ({"topology": "h100:8", "mesh": "fsdp=4"}, "takes 4 devices, and h100:8 has 8"),
        ({"topology": "h100:16", "mesh": "tensor=16"}, "use fsdp=16 or fsdp=8,tensor=2 or"),
        ({"topology": "h100:8", "max_new_tokens": 50_000}, "limit of 40960"),
        ({"topology": "h100:8", "batch_size": 0}, "--batch-size"),
    ],
)
def test_a_bad_question_is_refused(capsys, options, message):
    status, text = plan(capsys, **options)
    assert status == 2 and message in text


@pytest.mark.integration
@pytest.mark.parametrize("depth", [2, pytest.param(36, marks=pytest.mark.slow)])
def test_the_step_and_the_sampler_lower_with_the_tpus_kernel(depth):
    config = read_config(json.loads(QWEN.read_text()) | {"num_hidden_layers": depth}, "Qwen3")
    question = Question(model="", topology="", max_new_tokens=4096)
    programs = programs_for(question, Topology.parse("v5e:2x4"), config, {"data": 1, "fsdp": 4, "tensor": 2})
    assert programs.lowered_step("tpu").as_text().count("tpu_custom_call") >= 3  # forward, and two backward
    assert "tpu_custom_call" in programs.lowered_sampler("tpu").as_text()


def test_a_head_that_tensor_does_not_divide_counts_whole(capsys, tmp_path):
    settings = json.loads(QWEN.read_text())
    (odd := tmp_path / "odd.json").write_text(json.dumps(settings | {"vocab_size": settings["vocab_size"] - 1}))
    options = {"topology": "h100:8", "mesh": "fsdp=2,tensor=4", "micro_batch_size": 1}
    texts = [plan(capsys, model=model, **options)[1] for model in (QWEN, odd)]
    split, whole = (gib(text, "Peak in the update") - gib(text, "Weights") for text in texts)
    # Rounded, and two gradients.
    assert whole - split > 0.75 * settings["vocab_size"] * settings["hidden_size"] * 10 / 2**30


def test_the_suggested_micro_batch_size_is_no_larger_than_what_was_measured(capsys):
    question = {"model": "tiny", "topology": "h100:1", "prompt_tokens": 1100, "max_new_tokens": 64}
    suggested = plan(capsys, **question)[1]
    taken = plan(capsys, **question, micro_batch_size=re.search(r"--micro-batch-size (\d+)", suggested)[1])[1]
    before, after = (int(re.search(r"x ([\d,]+) tokens", text)[1].replace(",", "")) for text in (suggested, taken))
    assert after <= before
