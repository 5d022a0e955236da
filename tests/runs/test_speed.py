"""The options that save time change no result, and what is logged about time adds up."""

import errno
import gzip
import json
import os
import threading

import jax
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.models import cost
from jaxpo.rollout import generate
from jaxpo.runs import checkpoint, folder
from jaxpo.training import forward, step
from tests import helpers


def tied_on_short_prompts(prompt, completion_ids):
    return helpers.high_bytes(completion_ids) * (len(prompt) > 4)


@pytest.mark.parametrize("more", [{}, {"epochs": 2, "importance_cap": 2.0}])
def test_tied_groups_are_skipped_by_default_and_the_run_stays_the_same(tmp_path, rows_file, more):
    options = {"reward": tied_on_short_prompts, "steps": 1, "batch_size": 5, "optimizer": "sgd", "lr": 0.1} | more
    whole = helpers.train("grpo", rows_file, tmp_path / "whole", skip_no_signal=False, **options)
    skipping = helpers.train("grpo", rows_file, tmp_path / "skipping", **options)
    (found,) = helpers.untimed(skipping)
    assert found.pop("skipped_tokens") >= 0.35 and found["grad_norm"] > 0
    helpers.assert_close([found], helpers.untimed(whole))
    helpers.assert_close(helpers.weights_of(skipping), helpers.weights_of(whole), atol=1e-6)


def test_a_step_in_which_every_group_is_skipped_has_a_gradient_of_0(tmp_path, rows_file):
    run = helpers.train("grpo", rows_file, tmp_path / "run", steps=1, epochs=2, reward=lambda: 1)
    assert (run.curve("skipped_tokens"), run.curve("grad_norm")) == ({1: 1}, {1: 0})
    assert not run.curve("sampler_gap")


@pytest.mark.parametrize("changes", [{"kl": 0.1}, {"entropy": 0.1}, {"loss": lambda logp, advantage: advantage - logp}])
def test_skipping_is_refused_where_it_would_change_the_gradient(tmp_path, rows_file, changes, no_loading):
    with pytest.raises(InputError, match="would change the gradient"):
        helpers.train("grpo", rows_file, tmp_path / "run", skip_no_signal=True, **changes)


def test_reward_threads_run_at_once_and_change_nothing(tmp_path, rows_file, held_file):
    four = threading.Barrier(4, timeout=60)

    def waits(completion_ids):
        four.wait()
        return {"high_bytes": helpers.high_bytes(completion_ids)}

    threaded = helpers.train("grpo", rows_file, tmp_path / "threaded", steps=2, reward=waits, reward_threads=4)
    helpers.assert_same_run(threaded, helpers.train("grpo", rows_file, tmp_path / "plain", steps=2))
    with pytest.raises(InputError, match="--reward-threads needs a --reward that is a function of your own"):
        helpers.train("grpo", rows_file, tmp_path / "built-in", reward="final_number", reward_threads=2)
    with pytest.raises(InputError, match="--reward-threads needs a --reward that is a function of your own"):
        helpers.train("sft", rows_file, tmp_path / "sft", eval_data=held_file, reward="final_number", reward_threads=2)


def test_prompts_of_nearby_lengths_share_the_samplers_shape_and_an_outlier_pads_no_other(tmp_path, monkeypatch):
    def sizes(lengths):
        data, found = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": "x" * n} for n in lengths]), []
        ctx = helpers.setup(jaxpo.methods.grpo(reward=helpers.high_bytes), data, batch_size=1).replace(is_online=True)
        monkeypatch.setattr(generate, "sampler_inputs", lambda layout, *_: found.append(layout.prompts.tokens) or 1 / 0)
        for task in ctx.data:
            with pytest.raises(ZeroDivisionError):
                ctx.sample([task])
        return [tokens.shape[-1] for tokens in found]

    assert sizes([60, 90, 120]) == [128] * 3 and sizes([60, 90, 1000]) == [64, 96, 1024]


def test_the_phases_are_logged_and_traced(tmp_path, rows_file):
    run = helpers.train("grpo", rows_file, tmp_path / "run", steps=3, kl=0.1, profile=True)
    phases = ["sample", "score", "inspect", "update"]
    for line in run.metrics:
        assert 0 < sum(line[f"{phase}_seconds"] for phase in phases) <= line["step_seconds"] and line["mfu"] > 0
    (trace,) = run.path.glob("profile/**/perfetto_trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert [names.count(phase) for phase in phases] == [1, 1, 1, 1]


def test_the_arithmetic_of_a_pass_is_counted_as_by_hand():
    # A prompt of 3 and completions of 2 and 1: 6 tokens, 3 of them scored, and 6 + 9 + 4 pairs that see each other.
    in_a_layer = 32 * (32 + 16 + 16 + 32 + 3 * 48)
    assert cost.forward_flops(helpers.SMALL, [(3, [2, 1])]) == 2 * (6 * 2 * in_a_layer + 3 * 100 * 32 + 2 * 19 * 2 * 32)


@pytest.mark.parametrize(
    ("target", "flag"),
    [
        ("jaxpo.rollout.generate.sample_blocks", "--decode-slots"),
        (f"{forward.__name__}._inspect", "--micro-batch-size"),
        (f"{step.__name__}.compiled_step", "--micro-batch-size"),
        ("jaxpo.context.setup.init_learner", "--lora-rank"),
    ],
)
def test_running_out_of_memory_names_the_flag_to_lower(tmp_path, rows_file, monkeypatch, target, flag):
    monkeypatch.setattr(target, lambda *_: jax.numpy.zeros(2**50, "int8").block_until_ready())
    with pytest.raises(jaxpo.InputError, match=f"Out of memory in .*{flag}"):
        helpers.train("grpo", rows_file, tmp_path / "run", steps=1, kl=0.1)


@pytest.fixture
def slow_disk(monkeypatch):
    """Holds each checkpoint up at its very end, until the event is set."""
    free, real = threading.Event(), checkpoint._remove_old
    monkeypatch.setattr(checkpoint, "_remove_old", lambda *arguments: free.wait(60) and real(*arguments))
    return free


def test_the_next_step_samples_while_a_checkpoint_is_written(tmp_path, rows_file, slow_disk):
    def reward(completion_ids, episode):
        if episode.id[0] == 2 and not slow_disk.is_set():
            assert not (tmp_path / "run" / folder.CHECKPOINTED).exists()
            slow_disk.set()
        return helpers.high_bytes(completion_ids)

    run = helpers.train("grpo", rows_file, tmp_path / "run", reward=reward, steps=2, save_every=1)
    alone = helpers.train("grpo", rows_file, tmp_path / "alone", steps=1)
    assert helpers.distance(helpers.weights_of(run, 1), helpers.weights_of(alone)) == 0


@pytest.mark.parametrize("steps", [1, 3])
def test_a_save_that_fails_in_the_background_fails_the_run(tmp_path, rows_file, monkeypatch, steps):
    def refuse(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(checkpoint, "_remove_old", refuse)
    with pytest.raises(InputError, match="could not be written: Input/output error"):
        helpers.train("grpo", rows_file, tmp_path / "run", steps=steps, save_every=1)
    assert list(jaxpo.Run(tmp_path / "run").curve("loss")) == [1] and not folder.is_finished(tmp_path / "run")
