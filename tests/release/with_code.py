"""Runs and a sweep with code of the user's. Release 0.1 (commit 090badc) wrote `with_code.tar.xz` by this script."""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path

import jaxpo
from tests import helpers
from tests.release import stored

CODE = """\
SHARE = 0.25


def high(completion_ids):
    return sum(i > 127 for i in completion_ids) / len(completion_ids)


def share(completion):
    return SHARE
"""
RUBRIC = '[[item]]\nname = "share"\nreward = "mine.py:share"\n'
SHARED = stored.SHARED | {"eval_data": "held.jsonl"}
SWEEP = {
    "seeds": [0],
    "args": SHARED | {"steps": 1, "group_size": 4, "max_new_tokens": 8},
    "arms": {
        "grpo": {"method": "grpo", "reward": "mine.py:high"},
        "grape": {"method": "grape", "rubric": "rubric.toml"},
    },
}
EXERCISES = [{"text": "Add.", "test_list": [f"assert f({n}) == 1", "assert f(9) == 2"], "code": "f=1"} for n in (1, 2)]


def high(completion_ids):
    return sum(i > 127 for i in completion_ids) / len(completion_ids)


def train(name, steps):
    if name == "object":
        method, options = jaxpo.methods.grpo(reward=high, group_size=4, sampling=jaxpo.Sampling(8)), SHARED
    elif name == "code":
        method, options = "sft", stored.SHARED | {"data": "code.jsonl", "env": "code", "env.turns": 1}
    else:
        method, options = "grpo", SHARED | {"reward": "mine.py:high", "group_size": 4, "max_new_tokens": 8}
    return jaxpo.train(method, out=name, steps=steps, quiet=True, **options | {"keep_checkpoints": 1})


if __name__ == "__main__":
    archive = Path(__file__).with_suffix(".tar.xz")
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        stored.write_model()
        Path("model/jaxpo_tokenizer.json").unlink()  # so that it is a model with a chat template
        helpers.write_rows(Path("rows.jsonl"), helpers.ROWS[:3])
        helpers.write_rows(Path("held.jsonl"), helpers.ROWS[3:])
        helpers.write_rows(Path("code.jsonl"), EXERCISES)
        Path("mine.py").write_text(CODE)
        Path("rubric.toml").write_text(RUBRIC)
        jaxpo.sweep(SWEEP, out="sweep", quiet=True)
        names = [train(name, 1).path.name for name in ("file", "object", "code")]
        print(json.dumps(names))
        with tarfile.open(archive, "x:xz") as file:
            file.add(".", filter=stored.kept)
