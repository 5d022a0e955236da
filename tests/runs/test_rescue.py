"""A run that cannot go on says why, and keeps the steps that it has finished."""

import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.runs import checkpoint
from tests import helpers
from tests.sweeps.specs import wait_for

pytestmark = pytest.mark.integration

HANGS = """\
import os, re, threading

def reward(completion_ids, episode):
    is_held_out = episode.id[0] == 0
    if not is_held_out:
        os.environ["REACHED"] = str(episode.id[0])
    if os.environ.get("HANG") == f"{is_held_out} {os.environ.get('REACHED')}":
        open("waiting", "w")
        re.match("(a+)+$", "a" * 99 + "b") if not is_held_out else threading.Event().wait()
    return sum(i > 127 for i in completion_ids) / len(completion_ids)
"""


def command(tmp_path, method, options, **settings):
    words = [sys.executable, "-m", "jaxpo", "train", method, *helpers.flags(options), "--out", "run"]
    return subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **settings)


@pytest.mark.parametrize(("hang", "saved"), [("False 3", 2), pytest.param("True 3", 3, marks=pytest.mark.slow)])
def test_sigterm_saves_the_last_finished_step_while_a_reward_hangs(tmp_path, rows_file, held_file, hang, saved):
    (tmp_path / "my.py").write_text(HANGS)
    options = helpers.ONE_DEVICE | helpers.GRPO | {"data": rows_file, "eval_data": held_file, "steps": 3}
    options["reward"] = f"{tmp_path}/my.py:reward"
    process = command(tmp_path, "grpo", options, env=os.environ | {"HANG": hang})
    try:
        wait_for((tmp_path / "waiting").exists, process)
        process.terminate()
        assert f"Saved step {saved}" in process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM and checkpoint.saved_steps(tmp_path / "run") == [saved]
    helpers.assert_same_run(*(jaxpo.train("grpo", out=tmp_path / name, **options) for name in ("run", "unbroken")))


def test_a_slow_reward_is_named(tmp_path, rows_file, monkeypatch, caplog):
    def patient():
        wait_for(lambda: "has not returned" in caplog.text)

    monkeypatch.setattr("jaxpo.rewards.watch.PATIENCE", 0.05)
    helpers.scores_by(patient, [("q", "a")], rows_file)
    assert "The reward patient, on test, has not returned" in caplog.text


def test_a_failed_checkpoint_is_one_message_with_the_systems_reason(tmp_path, rows_file):
    options = helpers.ONE_DEVICE | {"data": rows_file, "steps": 1}
    no_cache = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONDONTWRITEBYTECODE": "1"}
    limited = ["sh", "-c", 'ulimit -f 400; exec "$@"', "sh", sys.executable, "-m", "jaxpo", "train", "sft"]
    words = [*limited, *helpers.flags(options), "--out", tmp_path / "run"]
    done = subprocess.run(words, env=no_cache, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1, done.stderr
    assert "could not be written" in done.stderr and "File too large" in done.stderr


def rooted(logp, weight):
    return jnp.sqrt(-logp * jnp.abs(weight - 0.5))


def test_a_run_whose_every_gradient_is_nan_fails_naming_the_term_and_the_row(tmp_path, rows_file):
    with pytest.raises(InputError, match=r"4 times in a row.*The sft term, rooted, fails on .*rows.jsonl, line 3"):
        helpers.train("sft", rows_file, tmp_path / "run", steps=4, batch_size=5, loss=rooted)
    assert not (tmp_path / "run" / ".finished").exists()


@pytest.mark.parametrize("options", [{"batch_size": 10**8}, {"batch_size": 1000, "group_size": 1000}])
def test_a_huge_batch_is_refused_at_once(tmp_path, rows_file, no_loading, options):
    with pytest.raises(InputError, match="the limit is 262,144"):
        helpers.train("grpo", rows_file, tmp_path / "run", **options)
