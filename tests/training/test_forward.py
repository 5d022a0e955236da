"""Padding, prompt sharing, micro-batching and the mesh change neither the loss nor its gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import Term, losses, reductions
from jaxpo.training import forward
from tests import helpers

TERMS = [Term("policy", losses.grpo), Term("entropy", lambda entropy: -entropy, 0.1, reductions.sequence_mean)]


@pytest.fixture(scope="module")
def model():
    return helpers.small_model()


@pytest.fixture(scope="module")
def batch(model):
    batch = helpers.random_batch()
    noise = 0.3 * np.random.default_rng(1).normal(size=batch.mask.shape)
    return batch.with_columns(old_logp=helpers.logp(model, batch) + noise)


@pytest.fixture(scope="module")
def expected(model, batch):
    metrics, gradients = helpers.loss_and_gradient(model, batch, TERMS)
    assert 0 < metrics["policy/clip_fraction"] < 1
    return metrics, gradients


def plain_log_probs(params, ids):
    """A textbook Llama on one whole sequence, with nothing shared, scanned or chunked."""
    config, length = helpers.SMALL, ids.shape[0]

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.rms_norm_eps) * scale

    def rotated(x):
        angles = np.arange(length)[:, None, None] * config.rotary.theta ** -(np.arange(4) / 4)
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], axis=-1)

    x = params["embedding"][ids]
    for depth in range(config.num_hidden_layers):
        w = {name: stacked[depth] for name, stacked in params["layers"].items()}
        q, k, v = (
            (norm(x, w["attention_norm"]) @ w[name].T).reshape(length, -1, 8) for name in ("query", "key", "value")
        )
        x += jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(length, -1) @ w["output"].T
        h = norm(x, w["mlp_norm"])
        x += (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
    return jax.nn.log_softmax(norm(x, params["final_norm"]) @ params["embedding"].T)


def test_shared_prompt_gradients_equal_plain_per_row_ones(model, batch, expected):
    ids = np.array(
        [
            [*prompt, *tokens, *[0] * (10 - len(prompt))]
            for prompt, tokens in zip(batch.prompts, batch.tokens, strict=True)
        ]
    )
    positions = np.array([len(prompt) - 1 + np.arange(8) for prompt in batch.prompts])

    def plain_loss(params):
        whole = jnp.take_along_axis(jax.vmap(plain_log_probs, (None, 0))(params, ids), positions[..., None], 1)
        ratio = jnp.exp(jnp.take_along_axis(whole, batch.tokens[..., None], -1)[..., 0] - batch.columns["old_logp"])
        advantage = batch.columns["advantage"][:, None]
        policy = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return policy.mean(where=batch.mask) + 0.1 * (jnp.exp(whole) * whole).sum(-1).mean(1, where=batch.mask).mean()

    loss, gradients = jax.jit(jax.value_and_grad(plain_loss))(model.params)
    helpers.assert_close((expected[0]["loss"], expected[1]), (loss, gradients), atol=2e-6)
    assert min(np.abs(leaf).max() for leaf in jax.tree.leaves(gradients)) > 1e-3


@pytest.mark.parametrize(("mesh", "micro_batch_size"), [({}, 1), ({}, 3), (helpers.CUBE, None), (helpers.CUBE, 1)])
def test_micro_batches_and_the_mesh_change_nothing(batch, expected, mesh, micro_batch_size):
    helpers.assert_close(
        helpers.loss_and_gradient(helpers.small_model(mesh), batch, TERMS, micro_batch_size), expected, atol=2e-6
    )


def test_the_ids_and_values_of_padding_change_nothing(model, batch, expected, monkeypatch):
    rng, pack = np.random.default_rng(0), forward.pack

    def pack_with_noisy_padding(*args, **kwargs):
        packing = pack(*args, **kwargs)
        tokens, _, source, targets = packing.packed
        tokens[..., source.max() + 1 :] = rng.integers(100, size=tokens.shape[-1] - source.max() - 1)
        targets.token[..., targets.count.max() :] = 7
        return packing

    monkeypatch.setattr(forward, "pack", pack_with_noisy_padding)
    noisy = dataclasses.replace(
        batch, tokens=np.where(batch.mask, batch.tokens, rng.integers(100, size=batch.mask.shape)).astype(np.int32)
    )
    noisy = noisy.with_columns(old_logp=np.where(batch.mask, batch.columns["old_logp"], np.nan))
    helpers.assert_close(helpers.loss_and_gradient(model, noisy, TERMS), expected, atol=1e-7)


def test_more_padding_and_another_row_order_change_nothing(model, batch, expected):
    def longer(array, fill=0):
        return np.pad(array, [(0, 0), (0, 16)], constant_values=fill) if array.ndim == 2 else array

    arrays = {name: longer(getattr(batch, name)) for name in ("tokens", "mask", "stop_banned")}
    columns = {name: longer(values) for name, values in batch.columns.items()}
    padded = dataclasses.replace(batch, temperature=longer(batch.temperature, 1), columns=columns, **arrays)
    helpers.assert_close(helpers.loss_and_gradient(model, padded.take(np.arange(8)[::-1]), TERMS), expected, atol=2e-6)


def test_completions_in_one_block_do_not_see_each_other(model, batch):
    row = int(np.flatnonzero(batch.group == 0)[-1])
    alone = helpers.logp(model, batch.take(np.array([row])))
    helpers.assert_close(alone[0][batch.mask[row]], helpers.logp(model, batch)[row][batch.mask[row]])


def test_bfloat16_gradients_are_float32_and_close(batch, expected):
    _, gradients = helpers.loss_and_gradient(helpers.small_model(dtype="bfloat16"), batch, TERMS)
    for found, exact in zip(jax.tree.leaves(gradients), jax.tree.leaves(expected[1]), strict=True):
        assert found.dtype == np.float32 and 0 < np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.integration
@pytest.mark.parametrize(("mesh", "memory"), [({}, 2**20), (helpers.CUBE, 2**32)])
def test_long_rows_in_tiles_equal_short_packs_with_whole_score_matrices(monkeypatch, model, mesh, memory):
    monkeypatch.setattr("jaxpo.models.attention._LONGEST_DENSE_ON_CPU", 256)
    batch = helpers.random_batch(sizes=(9, 4, 7, 9), longest=96)
    sizes = [forward.pack_loss(model.architecture, batch, TERMS, 1, size, 4)[1][0].line.shape[2] for size in (1, None)]
    assert sizes[0] <= 256 < sizes[1]
    found = helpers.loss_and_gradient(helpers.small_model(mesh, memory=memory), batch, TERMS)
    helpers.assert_close(found, helpers.loss_and_gradient(model, batch, TERMS, 1), atol=2e-6)


@pytest.mark.integration
@pytest.mark.parametrize("mesh", [{}, helpers.CUBE])
def test_a_gpus_attention_and_embedding_give_the_same_gradient(monkeypatch, model, mesh):
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", helpers.like_cudnn)
    batch = helpers.random_batch(sizes=(9, 4, 7, 9), longest=300)
    found = helpers.loss_and_gradient(helpers.small_model(mesh, kernel="cudnn"), batch, TERMS)
    helpers.assert_close(found, helpers.loss_and_gradient(model, batch, TERMS), atol=2e-6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("platform", "kernel", "call"), [("cuda", "gathered", "gather"), ("tpu", "splash", "tpu_custom")]
)
def test_the_gradient_lowers_for_accelerators_with_their_kernels(platform, kernel, call):
    config = dataclasses.replace(helpers.SMALL, head_dim=64, attention_cap=20.0)
    model = helpers.small_model(helpers.CUBE, dtype="bfloat16", config=config, kernel=kernel)
    batch = helpers.random_batch(longest=400)
    function, *arguments = forward.prepare_loss(model.architecture, batch, TERMS, 1, None)
    lowered = helpers.accumulate.trace(function, model.params, *arguments).lower(lowering_platforms=(platform,))
    assert "bf16" in lowered.as_text() and call in lowered.as_text()
