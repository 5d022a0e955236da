"""SmolLM2 takes steps on public tasks. It is first taught a right and a wrong way, so that groups are mixed."""

import json
import shutil

import pytest

import jaxpo
from jaxpo import envs
from tests import helpers

pytestmark = pytest.mark.slow


def conversation(world, row, *actions):
    state, text = world.reset(row)
    messages = []
    for action in actions:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": action}]
        state, feedback = world.step(state, action)
        text = feedback.text
    return {"messages": messages}


def reinforced(model, folder, lessons, row, **settings):
    shared = {"chat": True, "mesh": "data=1", "quiet": True}
    lessons, data = helpers.write_rows(folder / "ways.jsonl", lessons), helpers.write_rows(folder / "task.jsonl", [row])
    # At a constant rate the model swings from one way to the other.
    teaching = {"steps": 16, "batch_size": 2, "lr": 1e-4, "schedule": "linear"}
    taught = jaxpo.train("sft", model=model, data=lessons, out=folder / "sft", **teaching, **shared)
    run = jaxpo.train("grpo", model=taught, data=data, out=folder / "grpo", steps=2, batch_size=1, **shared, **settings)
    assert any(0 < line["reward"] < 1 and line["grad_norm"] > 0 for line in run.metrics)
    assert any(line["turns"] > 1 for line in run.metrics)
    assert all(line["sampler_gap"] < 0.05 and line["env_errors"] == 0 for line in run.metrics)


def test_on_mbpp(smol, tmp_path):
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    rows = map(json.loads, helpers.public_data("mbpp/mbpp.jsonl").read_text().splitlines())
    row, world = min(rows, key=lambda row: len(row["code"] + "".join(row["test_list"]))), envs.code()
    right = world.expert(world.reset(row)[0])
    lessons = [
        conversation(world, row, right),
        conversation(world, row, "```python\npass\n```", "```python\npass\n```"),
    ]
    reinforced(smol, tmp_path, lessons, row, env="code", max_new_tokens=32, **{"env.turns": 2})


def test_on_musique(smol, tmp_path):
    row = json.loads(helpers.public_data("musique/musique_train.json").read_text())[0]
    world, search = envs.search(results=1), f"<search>{row['question_decomposition'][0]['question']}</search>"
    lessons = [conversation(world, row, search, f"<answer>{answer}</answer>") for answer in (row["answer"], "Nobody")]
    reinforced(smol, tmp_path, lessons, row, env="search", max_new_tokens=24, **{"env.turns": 2, "env.results": 1})
