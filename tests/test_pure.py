"""The pure step under `jit`, `pmap` and `shard_map` is the trainer's step on its mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxpo
from jaxpo import InputError, Term, losses, pure
from tests import helpers

TERMS = Term("policy", losses.grpo), Term("entropy", losses.entropy_bonus, 0.1)
OPTIONS = {"optimizer": "sgd", "lr": 0.1, "micro_batch_size": 1}
SHARDS = 2


def context(rows_file, **options):
    return helpers.setup(jaxpo.methods.sft(), rows_file, **OPTIONS | options).at(1)


def mapped(check_vma=False):
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("i")), "out_specs": PartitionSpec(), "check_vma": check_vma}
    mesh = Mesh(jax.devices()[:SHARDS], "i")
    return jax.jit(jax.shard_map(functools.partial(pure.step, axis_name="i"), mesh=mesh, **specs))


pmapped = jax.pmap(functools.partial(pure.step, axis_name="i"), "i", in_axes=(None, 0), out_axes=None)


@pytest.mark.integration
def test_every_way_to_run_the_step_equals_the_mesh(rows_file):
    batch, on_mesh = helpers.random_batch(), context(rows_file, mesh="data=2,fsdp=2,tensor=2")
    update, on_mesh = jaxpo.methods.minimize(*TERMS), on_mesh.replace(learner=on_mesh.setup.new_learner())
    batch = batch.with_columns(old_logp=on_mesh.inspect(batch) + 0.1)
    _, learner, expected = update.step(None, batch, on_mesh)

    ctx = context(rows_file)
    state = jax.device_get(pure.init(ctx))
    assert helpers.distance(state[0], jax.device_get(learner.params)) > 1e-3
    for step, shards in [(jax.jit(pure.step), 1), (pmapped, SHARDS), (mapped(), SHARDS)]:
        (params, _), metrics = step(state, pure.batch_work(ctx, batch, *TERMS, shards=shards))
        helpers.assert_close(params, learner.params, atol=1e-6)
        helpers.assert_close(metrics, {name: expected[name] for name in metrics})
    helpers.assert_close(ctx.with_params(params).inspect(batch), on_mesh.replace(learner=learner).inspect(batch))


def squared_error(params, micro_batch, scale):
    error = micro_batch["x"] @ params["weight"] - micro_batch["y"]
    return scale * (error**2).sum(), {"rows": jnp.float32(len(error))}


@pytest.fixture
def regression(rows_file):
    rng, ctx = np.random.default_rng(0), context(rows_file, max_grad_norm=0)
    data = {"x": rng.normal(size=(SHARDS, 3, 4, 5)), "y": rng.normal(size=(SHARDS, 3, 4))}
    return ctx, jax.device_get(pure.init(ctx, {"weight": jnp.ones(5)})), data


@pytest.mark.parametrize("step", [pmapped, mapped()], ids=["pmap", "shard_map"])
def test_any_model_takes_the_step_of_the_closed_form(regression, step):
    ctx, state, data = regression
    (params, _), metrics = step(state, pure.custom_work(ctx, squared_error, data, 0.5))
    x, y = data["x"].reshape(-1, 5), data["y"].ravel()
    helpers.assert_close(params["weight"], 1 - 0.1 * x.T @ (x.sum(axis=1) - y))
    assert metrics["rows"] == len(y)


def test_misuse_that_would_give_a_wrong_gradient_is_refused(regression, rows_file):
    ctx, state, data = regression
    work = pure.custom_work(ctx, squared_error, data, 0.5)
    with pytest.raises(InputError, match="check_vma=False"):
        mapped(check_vma=True)(state, work)
    with pytest.raises(InputError, match="has 2 shards, but axis_name=None has 1"):
        jax.pmap(pure.step, in_axes=(None, 0))(state, work)
    with pytest.raises(InputError, match=r"same \[shards, micro-batches\]"):
        pure.custom_work(ctx, squared_error, data | {"y": data["y"][:1]})
    with pytest.raises(InputError, match="mesh='data=1'"):
        pure.batch_work(context(rows_file, mesh="data=2"), helpers.random_batch(), *TERMS)


@pytest.mark.integration
def test_a_second_step_on_one_batch_is_clipped(rows_file):
    ctx, batch, step = context(rows_file, lr=1.0), helpers.random_batch(), jax.jit(pure.step)
    work = pure.batch_work(ctx, batch, TERMS[0])
    state, first = step(pure.init(ctx), work)
    again = pure.batch_work(ctx.with_params(state[0]), batch, TERMS[0])
    clipped = [step(state, own)[1]["policy/clip_fraction"] for own in (work, again)]
    assert first["policy/clip_fraction"] == 0 < clipped[0] == clipped[1]
