"""The command line, and bad input: a short message that names the cause, before any weights load."""

import json
import os
import re
import subprocess
import sys

import pytest

import jaxpo
from jaxpo.cli import main
from jaxpo.commands import train
from jaxpo.errors import flag
from jaxpo.methods.recipes import RECIPES
from tests import helpers

USER_CODE = """
import jax.numpy as jnp

def my_loss(logp, old_logp, advantage, *, clip=0.2):
    ratio = jnp.exp(logp - old_logp)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)

def misnamed(logp, advantages): ...
def on_text(logp, answer): ...
def on_value(logp, value): ...
def reward(completion_ids):
    return completion_ids[0] / 256
def per_row(mask):
    return mask.sum(1)
def on_hidden(hidden):
    return hidden @ jnp.ones(127)
def not_a_recipe(): ...
"""
GOOD = {"prompt": "1+1=", "completion": "2", "answer": "2"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, rows_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(USER_CODE)
    (tmp_path / "broken.py").write_text("import no_such_module\n")


def command(method="grpo", **changes):
    options = {"model": "tiny", "data": "rows.jsonl", "out": "run"} | (
        {"reward": "final_number"} if method in ("grpo", "ppo", "pipo", "dapo", "rloo", "rft") else {}
    )
    return ["train", method, *helpers.flags({k: v for k, v in (options | changes).items() if v is not None})]


@pytest.fixture
def refusal(capsys, tmp_path, no_loading):
    def run(words):
        assert main(words) == 2
        message = capsys.readouterr().err
        assert message.startswith("jaxpo: error: ") and len(message) < 500 and message.count("\n") <= 2
        assert not (tmp_path / "run").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "Name a method"),
        (command("grop"), "Did you mean 'grpo'"),
        (command("my.py:not_a_recipe"), "must return a Method"),
        (command(group_sise=4), "Did you mean '--group-size'"),
        (command(beams=2), "no option --beams"),
        (command("sft", temperature=0.5), "train sft has no option --temperature"),
        (command(reward=None, out=None), "needs --out, --reward"),
        ([*command(), "--lr"], "--lr needs a value"),
        ([*command(), "--reward", "brevity"], "given twice. Join rewards with commas"),
        ([*command(), "stray"], "Unexpected 'stray'"),
        (command(steps="1.5"), "--steps must be a whole number"),
        (command(steps=-1), "--steps must be at least 0"),
        (command(reduction="my.py:per_row"), "must return [N, T] weights"),
        (command(loss="my.py:on_hidden"), "The loss on_hidden fails"),
        (command(lr="nan"), "--lr must be a number"),
        (command(seed=-1), "--seed must be between"),
        (command(dtype="float16"), "float32 or bfloat16"),
        (command(group_size=1), "--group-size 1"),
        (command(temperature=0), "--temperature 0"),
        (command("rloo", group_size=1), "--group-size 1"),
        (command("pipo", base="dapo", group_size=1), "--group-size 1"),
        (command("pipo", window=1), "--window must be at least 2"),
        (command("pipo", constant_weight=1, damping=0.5), "--damping does nothing beside --constant-weight"),
        (command("pipo", base="sft", reward=None), "--base must be an online method"),
        (command("pipo", base="rft"), "which this method's loss does not ask for"),
        (command("pipo", base="pipo"), "wraps a method too"),
        (command("pipo", base="gpso"), "Did you mean 'gspo'"),
        (command("pipo", gamma=0.9), "has no option --gamma"),
        (command("ppo", lam=2), "between 0 and 1"),
        (command("dapo", overlong_buffer=300, epochs=2), "above --max-new-tokens"),
        (command("rft", keep_best=9), "above --group-size"),
        (command("distill"), "needs --teacher"),
        (command("distill", teacher="./missing"), "no such folder"),
        (command("dpo"), "no column 'chosen'"),
        (command("dpo", loss="simpo", reference_cache="x"), "uses no reference model"),
        (command(teacher="tiny"), "no loss asks for teacher_logp"),
        (command(loss="distill"), "Give a --teacher"),
        (command(loss="ipo"), "jaxpo train dpo"),
        (command("sft", reduction="constant"), "asks for 'max_new_tokens'"),
        (command(kl_estimator="kl_k2"), "needs a --kl"),
        (command(head_lr=0.1), "value or reward head"),
        (command(lora_alpha=8), "need a --lora-rank"),
        (command(lora_rank=2, lora_targets="querry"), "Did you mean 'query'"),
        (command(reward="./missing"), "no such folder"),
        (command(min_new_tokens=9, max_new_tokens=8), "is above --max-new-tokens"),
        (command(minibatches=9), "cannot split a --batch-size of 8"),
        (command(eval_every=2), "needs --eval-data"),
        (command(eval_size=2), "needs --eval-data"),
        (command(system="Hi"), "Add --chat"),
        (command(mesh="data=16"), "needs 16 devices, but this machine has 8"),
        (command(mesh="tensor=4"), "tensor=4 does not divide the model's 2 key-value heads"),
        (command(mesh="fsdp=3"), "Sizes that do: 1, 2, 4, 8"),
        (command(mesh="fdsp=2"), "Did you mean 'fsdp'"),
        (command(mesh="2x2"), "is not AXIS=SIZE"),
        (command(mesh="data=0"), "size of 1 or more"),
        (command(model="./missing"), "no such folder"),
        (command(model="."), "has no config.json"),
        (command(model="rows.jsonl"), "is a file"),
        (command(tokenizer="my.py"), "not a SentencePiece model"),
        (command(stop_ids=999), "outside the vocabulary"),
        (command(data="missing.jsonl"), "no data file missing.jsonl"),
        (command(columns="prompt=anser"), "Did you mean 'answer'"),
        (command(max_length=12, max_new_tokens=7), "rows.jsonl, line 4: too long"),
        (command(max_length=9999), "above the model's limit"),
        (command("sft", max_length=4, overlong="drop"), "All 5 train rows are longer than 4 tokens"),
        (
            command(loss="my.py:misnamed", model="./missing", chat=False),
            "Did you mean 'advantage'? Known names: logp, old_logp",
        ),
        (command(loss="my.py:on_text"), "line 1: the loss needs a number in column 'answer'"),
        (command(loss="my.py:on_value"), "'value', which this method does not provide"),
        (command("sft", loss="my.py:my_loss"), "asks for 'advantage'"),
        (command(loss="my.py:myloss"), "Did you mean 'my_loss'"),
        (command(loss="other.py:f"), "does not exist"),
        (command(loss="broken.py:f"), "No module named 'no_such_module' (broken.py, line 1)"),
        (command(**{"loss.clip": 0.3}), "it has clip_low, clip_high"),
        (command(**{"loss.clip_low": "wide"}), "--loss.clip-low must be a number"),
        (command(reward="final_numbr"), "Did you mean 'final_number'"),
        (command(reward="format", **{"reward.pattern": "("}), "not a regular expression"),
        (command(out="rows.jsonl"), "is a file"),
        (["eval", "--model", "tiny", "--data", "sums", "--samples", "4"], "--samples needs a --reward"),
        (["eval", "--model", "tiny", "--data", "sums", "--reward", "brevity", "--pass-at", "4"], "--pass-at 4"),
        (["export", ".", "--out", "run"], "not a jaxpo run folder"),
        (["report", "missing"], "not a jaxpo run folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_command_is_refused(refusal, words, expected):
    assert expected in refusal(words)


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        (
            "grpo",
            {"question": "1+1=", "answer": "2"},
            "no column 'prompt'; the row has question, answer. Try --columns prompt=question",
        ),
        ("grpo", {"prompt": "1+1=", "solution": "2"}, "Try --columns answer=solution"),
        ("grpo", GOOD | {"answer": "two"}, "column 'answer' is not one number"),
        ("grpo", GOOD | {"prompt": None}, "column 'prompt' must be text or a list of messages, not null"),
        ("grpo", GOOD | {"prompt": ""}, "column 'prompt' is empty"),
        ("grpo", GOOD | {"prompt": "\ud83d"}, "surrogate"),
        ("grpo", GOOD | {"prompt": "x" * 5000}, "too long: the prompt with --max-new-tokens 256 takes 5256 tokens"),
        ("grpo", GOOD | {"prompt": [{"role": "usr", "content": "hi"}]}, "Did you mean 'user'"),
        ("grpo", GOOD | {"prompt": [{"role": "user"}]}, "needs text as its content"),
        ("grpo", GOOD | {"prompt": ["hi"]}, "must be an object with role and content"),
        ("sft", {"prompt": "1+1=", "answer": "2"}, "Try --columns completion=answer"),
        ("sft", GOOD | {"completion": ""}, "column 'completion' is empty"),
        ("sft", GOOD | {"completion": [{"role": "assistant", "content": "2"}]}, "Add --chat"),
        ("sft", {"messages": [{"role": "user", "content": "hi"}]}, "no assistant message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("option", ["data", "eval_data"])
def test_a_bad_row_is_refused_with_its_file_and_line(refusal, tmp_path, option, method, row, expected):
    helpers.write_rows(tmp_path / "bad.jsonl", [GOOD, row])
    message = refusal(command(method, **{option: "bad.jsonl"}))
    assert "bad.jsonl, line 2: " in message and expected in message


def test_a_character_that_the_output_cannot_encode_is_shown_escaped(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,completion\nCafé?,Yes\n", encoding="utf-8")
    words = [sys.executable, "-m", "jaxpo", "data", tmp_path / "rows.csv"]
    done = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"Caf\xe9" in done.stdout


def test_a_real_process_exits_without_a_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "jaxpo", *command(loss="my.py:misnamed")], capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.startswith("jaxpo: error: ") and done.stderr.count("\n") == 1


@pytest.mark.integration
def test_train_eval_export_and_report_with_a_users_loss(tmp_path, capsys):
    options = helpers.ONE_DEVICE | helpers.GRPO | {"reward": "my.py:reward", "steps": 2, "epochs": 2, "quiet": None}
    assert main([*command(loss="my.py:my_loss", **options), "--loss.clip=0.05", "--advantage.scale=false"]) == 0
    assert f"Report: {tmp_path / 'run' / 'report.html'}" in capsys.readouterr().err
    clips = {"loss.clip_low": 0.05, "loss.clip_high": 0.05}
    built_in = helpers.train(
        "grpo", "rows.jsonl", "same", **options | clips | {"quiet": True, "advantage.scale": False}
    )
    helpers.assert_close(jaxpo.Run(tmp_path / "run").curve("loss"), built_in.curve("loss"))
    assert built_in.curve("policy/clip_fraction")[1] > 0

    assert main(["export", "run", "--out", "exported"]) == main(["report", "run"]) == 0
    assert len({path.stat().st_mode for path in (tmp_path / "exported").iterdir()}) == 1
    capsys.readouterr()
    results = []
    for subject in (
        ["run"],
        ["--model", "exported", "--reward", "my.py:reward", "--max-new-tokens", "8", "--dtype", "float32"],
    ):
        assert main(["eval", *subject, "--data", "rows.jsonl", "--samples", "3", "--mesh", "data=1"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] | {"trained_rows": 5} and "pass@3" in results[0]


@pytest.mark.parametrize("method", RECIPES)
def test_help_describes_every_option(method, capsys):
    assert main(["train", method, "--help-all"]) == 0
    text = capsys.readouterr().out
    assert all(option.help and flag(name) in text for name, option in train.train_options(RECIPES[method]).items())


def test_help_wins_over_a_mistake_and_names_the_default_losss_settings(capsys):
    assert main(["train", "grpo", "stray", "--help"]) == main(["robustness", "tiny", "--help"]) == 0
    assert "--loss.clip-high" in capsys.readouterr().out


def test_help_lists_the_usual_options_with_the_required_ones_first(capsys):
    assert main(["train", "pipo", "--help"]) == main(["train", "grpo", "--help"]) == 0
    _, wrapped, plain = (re.findall(r"^  (--[\w-]+)", t, re.MULTILINE) for t in capsys.readouterr().out.split("usage:"))
    assert plain[:4] == ["--model", "--data", "--out", "--reward"] and len(plain) < 25
    assert {"--lr", "--loss", "--group-size"} <= set(plain) and "--decode-slots" not in plain
    assert set(wrapped) - set(plain) == {"--base", "--window", "--damping", "--signal-cap", "--constant-weight"}
