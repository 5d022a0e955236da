"""`--sampler-devices`: some devices sample the next batch while the others train."""

import dataclasses
import os
import threading

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, methods
from jaxpo.devices import halves
from jaxpo.devices.mesh import make_mesh
from jaxpo.runs import checkpoint
from tests import helpers

APART = {"sampler_devices": 1, "lr": 0.3, "optimizer": "sgd"}
CORRECTED = APART | {"importance_cap": 2.0}


def grpo(reward=helpers.high_bytes):
    update = methods.Update(importance_cap=2.0)
    return methods.grpo(reward=reward, group_size=4, sampling=jaxpo.Sampling(8), update=update)


def test_a_batch_is_sampled_by_the_weights_of_the_step_before_and_corrected_for_it(rows_file):
    method = grpo()
    ctx = helpers.setup(method, rows_file, **APART)
    state, weights = method.init(ctx), []
    for number in (1, 2, 3):
        weights.append(jax.tree.map(np.array, state.learner.params))
        state, episodes, metrics = method.step(state, ctx.at(number).tasks, ctx.at(number))
    batch = jaxpo.to_batch(episodes)
    stale, present = (ctx.with_params(own).inspect(batch)[batch.mask] for own in weights[1:])
    helpers.assert_close(batch.columns["sampler_logp"][batch.mask], stale)
    assert metrics["skipped_tokens"] == 0 and np.abs(present - stale).mean() > 0.01
    helpers.assert_close(metrics["policy/factor"], np.minimum(np.exp(present - stale), 2).mean())
    assert {e.id[0] for e in episodes} == {3} and {e.group for e in episodes} == {t.id for t in ctx.at(3).tasks}


def test_with_weights_that_stand_still_it_is_the_on_policy_run(tmp_path, rows_file, held_file):
    options = CORRECTED | {"lr": 0.0, "steps": 3, "eval_data": held_file}
    apart = helpers.train("grpo", rows_file, tmp_path / "apart", **options)
    together = helpers.train("grpo", rows_file, tmp_path / "together", **options | {"sampler_devices": None})
    assert helpers.untimed(apart) == helpers.untimed(together) and apart.samples == together.samples


def test_the_halves_work_at_the_same_time_on_different_devices(rows_file):
    both, devices, base = threading.Barrier(2, timeout=60), {}, grpo()

    def meeting(name, step):
        def wrapped(state, x, ctx):
            devices[name] = jax.tree.leaves(ctx.learner.params)[0].devices()
            if ctx.step == step:
                both.wait()
            return base.slots[name].step(state, x, ctx)

        return dataclasses.replace(base.slots[name], step=wrapped)

    state, _ = helpers.drive(
        base.with_slots(collect=meeting("collect", 3), update=meeting("update", 2)), rows_file, 2, **APART
    )
    assert not both.broken and state.slots["waiting"]["episodes"][0].id == (3, 0)
    assert devices == {"collect": {jax.devices()[0]}, "update": {jax.devices()[1]}}


CASES = {
    "grpo": {},
    "ppo": {"lora_rank": 2, "kl": 0.1, "minibatches": 2},
    "dapo": {"mesh": "fsdp=2,tensor=2", "sampler_devices": 4},
    "pipo": {"window": 2},
    "rail": {"counts": 2},
    "tapr": {"env": "tests/worlds.py:echo", "reward": None},
    "pats": {"env": "tests/worlds.py:fussy", "reward": None},
    "distill": {"teacher": "tiny", "reward": None},
    "rrpo": {"projection_steps": 5, "control": "shuffled", "reward": None},
    "grape": {"rubric": "tests/rubric.toml", "judge": "tiny", "reward": None},
}


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "grpo" else pytest.mark.slow) for name in CASES]
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, rows_file, method):
    options = {name: value for name, value in (helpers.GRPO | CORRECTED | CASES[method]).items() if value is not None}
    unbroken = helpers.train(method, rows_file, tmp_path / "unbroken", steps=4, **options)
    helpers.train(method, rows_file, tmp_path / "run", steps=2, **options)
    helpers.assert_same_run(helpers.train(method, rows_file, tmp_path / "run", steps=4, **options), unbroken)


def test_an_update_is_saved_though_the_sampling_beside_it_fails(tmp_path, rows_file, monkeypatch):
    def reward(completion_ids, episode):
        assert episode.id[0] < 3 or "MENDED" in os.environ
        return helpers.high_bytes(completion_ids)

    options = CORRECTED | {"reward": reward, "steps": 4}
    with pytest.raises(InputError, match="AssertionError"):
        helpers.train("grpo", rows_file, tmp_path / "run", **options)
    assert checkpoint.saved_steps(tmp_path / "run") == [2]
    monkeypatch.setenv("MENDED", "1")
    assert list(helpers.train("grpo", rows_file, tmp_path / "run", **options).curve("loss")) == [1, 2, 3, 4]


def test_weights_cross_to_another_mesh_rounded_and_split_for_it():
    sampling, training = halves.divide(4)
    architecture, params = helpers.small_model(dtype="bfloat16")
    trainer = dataclasses.replace(architecture, mesh=make_mesh({"fsdp": 2, "tensor": 2}, training))
    sampler = dataclasses.replace(architecture, mesh=halves.sampling_mesh(sampling, trainer.mesh))
    split = jax.tree.map(lambda array, leaf: jax.device_put(array, leaf.sharding), params, trainer.abstract_params())
    copy = halves.copied(split, sampler.abstract_for_inference())
    jax.tree.map(np.testing.assert_array_equal, copy, architecture.for_inference(params))
    up = copy["layers"]["up"]
    assert up.devices() == set(jax.devices()[:4]) and up.addressable_shards[0].data.shape == (2, 24, 32)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("grpo", APART, "Add --importance-cap 2"),
        ("sft", APART, "is for a method whose step"),
        ("grpo", CORRECTED | {"sampler_devices": 8}, "needs 9 devices"),
        ("grpo", CORRECTED | {"mesh": "fsdp=8"}, "with --sampler-devices 1 needs 9 devices"),
        ("grpo", CORRECTED | {"mesh": "tensor=2"}, "a multiple of 2 devices to sample"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(tmp_path, rows_file, method, options, message, no_loading):
    with pytest.raises(InputError, match=message):
        helpers.train(method, rows_file, tmp_path / "run", **options)


def test_a_loop_of_ones_own_may_not_change_the_tasks(rows_file):
    method = grpo()
    ctx = helpers.setup(method, rows_file, **APART)
    state = method.step(method.init(ctx), ctx.at(1).tasks, ctx.at(1))[0]
    with pytest.raises(InputError, match=r"must be ctx\.tasks"):
        method.step(state, ctx.at(1).tasks, ctx.at(2))
