"""Each kernel against attention in float64 on whole sequences, with nothing packed. Pallas is interpreted.

cuDNN needs a GPU, so a stand-in keeps to its documented behaviour here. The accelerator check runs the real one.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from scipy import special

from jaxpo.devices.mesh import make_mesh
from jaxpo.models import attention
from jaxpo.models.attention import blocked, gathered, splash, trial
from jaxpo.models.attention.cached import Progress
from jaxpo.models.attention.masks import NO_WINDOW, AttentionSpans, KeyValue, Scoring, visible_tiles, whole_mask
from jaxpo.models.embedding import summed_in_order
from tests import helpers

HEADS, REPEATS, WIDTH = 2, 2, 32


def packed(rng, size):
    """A row of random blocks, and the indices of each whole sequence in it."""
    position, end, sequences = [], [], []
    while (left := size - len(end)) > size // 8:
        prompt, *lengths = rng.multinomial(rng.integers(left // 2, left), rng.dirichlet(np.ones(4))).tolist()
        shared = list(range(len(end), len(end) + prompt))
        position, end = [*position, *range(prompt)], end + [len(end) + prompt + sum(lengths)] * prompt
        for length in lengths:
            sequences.append(shared + list(range(len(end), len(end) + length)))
            position, end = [*position, *range(prompt, prompt + length)], end + [len(end) + length] * length
    sequences += [[index] for index in range(len(end), size)]
    return AttentionSpans(
        jnp.array(position + [0] * left), jnp.array(end + list(range(len(end) + 1, size + 1)))
    ), sequences


def plain(query, key, value, sequences, window, cap):
    attended = np.zeros(query.shape)
    for indices in filter(None, sequences):
        scores = query[:, indices].swapaxes(1, 2) @ key[:, None, indices].mT
        distance = np.subtract.outer(*[np.arange(len(indices))] * 2)
        scores = np.where(
            (distance >= 0) & (distance < window), cap * np.tanh(scores / cap) if cap else scores, -np.inf
        )
        attended[:, indices] = (special.softmax(scores, axis=-1) @ value[:, None, indices]).swapaxes(1, 2)
    return attended


def densely(scoring, query, new, spans, window):
    return attention.attend_densely(scoring, *jax.tree.map(lambda a: a[None], (spans, query, new)), window)[0]


@pytest.fixture(autouse=True)
def cudnn_stand_in(monkeypatch):
    monkeypatch.setattr(cudnn, "dot_product_attention", helpers.like_cudnn)
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", helpers.like_cudnn)


def on_a_gpu(kernel, scoring, query, new, spans, window):
    """With the tightest bound that it may be given."""
    rows, longest = jax.tree.map(lambda a: a[None], (spans, query, new)), int(np.asarray(spans.position).max()) + 1
    return attention.attend(kernel, scoring, make_mesh({}), *rows, window, longest)[0]


KERNELS = {
    "dense": (densely, 256),
    "blocked": (blocked.attend_row, 5 * blocked.TILE),
    "splash": (functools.partial(splash.attend_row, interpret=True), 2 * splash.TILE),
    "gathered": (functools.partial(on_a_gpu, "gathered"), 1100),
    "gathered in turns": (functools.partial(on_a_gpu, "gathered"), 1100),
    "cudnn": (functools.partial(on_a_gpu, "cudnn"), 1100),
}


@pytest.mark.parametrize(("window", "cap"), [(NO_WINDOW, None), (40, 3.0)])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_match_whole_sequences(monkeypatch, name, window, cap):
    cap = None if name == "cudnn" else cap
    if name == "gathered in turns":
        monkeypatch.setattr(gathered, "_MOST_ENTRIES", 0)
    (kernel, size), rng = KERNELS[name], np.random.default_rng(window)
    spans, sequences = packed(rng, size)
    shapes = (HEADS, size, REPEATS, WIDTH), (HEADS, size, WIDTH), (HEADS, size, WIDTH)
    inputs, incoming = [0.7 * rng.normal(size=shape) for shape in shapes], rng.normal(size=shapes[0])

    @jax.jit
    def both(*inputs):
        attended, backward = jax.vjp(
            lambda query, *new: kernel(Scoring("float32", cap), query, KeyValue(*new), spans, jnp.int32(window)),
            *inputs,
        )
        return attended, backward(jnp.float32(incoming))

    attended, gradients = jax.device_get(both(*inputs))
    np.testing.assert_allclose(attended, plain(*inputs, sequences, window, cap), atol=2e-5)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        moved = [[a + step * direction if i == index else a for i, a in enumerate(inputs)] for step in (1e-5, -1e-5)]
        above, below = (np.vdot(plain(*arrays, sequences, window, cap), incoming) for arrays in moved)
        assert np.vdot(gradient, direction) == pytest.approx((above - below) / 2e-5, rel=1e-3)


@pytest.mark.parametrize("window", [NO_WINDOW, 20])
def test_no_tile_that_holds_a_visible_pair_is_skipped_and_most_others_are(window):
    for seed in range(10):
        spans, _ = packed(np.random.default_rng(seed), 512)
        needed = np.asarray(whole_mask(spans, window)).reshape(32, 16, 32, 16).any(axis=(1, 3))
        visited = np.asarray(visible_tiles(spans, window, 16))
        assert (visited >= needed).all() and visited.sum() < 1.5 * needed.sum()


def test_the_memory_of_long_rows_grows_in_proportion_to_their_length():
    def scratch(size):
        def total(query, new, spans):
            return blocked.attend_row(Scoring("float32", None), query, new, spans, jnp.int32(NO_WINDOW)).sum()

        keys, index = jnp.zeros((HEADS, size, WIDTH)), jnp.arange(size)
        given = jnp.zeros((HEADS, size, REPEATS, WIDTH)), KeyValue(keys, keys), AttentionSpans(index, index)
        return jax.jit(jax.grad(total, (0, 1))).lower(*given).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 8.5 * scratch(2048) and scratch(16384) < 16384**2 / 2


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_no_mask_or_matrix_of_scores_nears_a_32_bit_index_at_any_length(use_cudnn):
    for length in (300, 4608, 8192, 33_000, 131_072):
        tiles = gathered.tiling(1, length, attention.sequence_bound("cudnn", length), 16, use_cudnn)
        assert length <= tiles.count * tiles.tile < length + 128 * tiles.count
        assert tiles.pairs * (1 if use_cudnn else 16) < 2**31


HEADS_OF_A_MODEL = dataclasses.replace(helpers.SMALL, head_dim=16, window=64, sliding_layers=(0,))


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (lambda found: found, None),
        (lambda found: found if isinstance(found, tuple) else 2 * found, "off by 100%"),
        (lambda found: (found[0], found[1] / np.log(2)) if isinstance(found, tuple) else found, "is off by"),
        (lambda found: jax.tree.map(lambda part: part * np.nan, found), "is off by nan"),
        (len, "failed"),
    ],
    ids=["sound", "rows", "decoding", "nan", "raises"],
)
def test_a_kernel_is_tried_on_the_machine_before_it_is_used(monkeypatch, caplog, fault, warning):
    def faulty(*given, **settings):
        return fault(helpers.like_cudnn(*given, **settings))

    monkeypatch.setattr(cudnn, "dot_product_attention", faulty)
    monkeypatch.setattr("jax._src.nn.functions.cudnn_dot_product_attention", faulty)
    assert trial.passes.__wrapped__("cudnn", HEADS_OF_A_MODEL, "float32") == (warning is None)
    assert caplog.text == "" if warning is None else warning in caplog.text


@pytest.mark.parametrize(
    ("platform", "dtype", "changes", "kernel"),
    [
        ("tpu", "bfloat16", {"attention_cap": 50.0}, "splash"),
        ("tpu", "float32", {}, "blocked"),
        ("cpu", "bfloat16", {}, "blocked"),
        ("gpu", "bfloat16", {"head_dim": 96}, "cudnn"),
        ("gpu", "bfloat16", {"head_dim": 100}, "gathered"),
        ("gpu", "bfloat16", {"attention_cap": 50.0}, "gathered"),
        ("gpu", "float32", {}, "gathered"),
    ],
)
def test_each_platform_gets_its_kernel_where_that_suits(platform, dtype, changes, kernel):
    assert attention.kernel_for(platform, dtype, dataclasses.replace(helpers.SMALL, **changes)) == kernel


@pytest.mark.parametrize(
    ("kernel", "branch"), [("blocked", "cpu"), ("blocked", "default"), ("gathered", "default"), ("cudnn", "default")]
)
@pytest.mark.parametrize(("dtype", "tolerance", "window"), [("float32", 1e-5, 20), ("bfloat16", 0.03, NO_WINDOW)])
def test_decoding_from_the_cache_is_attention_on_every_platform(monkeypatch, kernel, branch, dtype, tolerance, window):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, **branches: branches[branch](*given))
    rng, steps, mesh, prompt_length = np.random.default_rng(0), 70, make_mesh({}), np.array([4, 0])
    queries, (keys, values) = rng.normal(size=(steps, 2, 2, 3, 2, 8)) / 3, rng.normal(size=(2, steps, 2, 2, 3, 8))
    prompt = rng.normal(size=(2, 2, 2, 8, 8))

    def step(cache, given):
        clock, query, new = given
        progress = Progress(clock, jnp.full(2, clock), jnp.array(prompt_length), jnp.ones((2, 3), bool))
        settings = kernel, Scoring(dtype, None), mesh, window != NO_WINDOW
        shared = KeyValue(*jnp.asarray(prompt, dtype))
        return attention.attend_next(*settings, progress, shared, cache, query, new, window)[::-1]

    empty = attention.empty_cache(kernel, helpers.SMALL, dtype, mesh, 2, 3, steps)
    found = np.asarray(jax.lax.scan(step, empty, (np.arange(steps), queries, KeyValue(keys, values)))[1])
    for clock, block, head, sequence in np.ndindex(steps, 2, 2, 3):
        key, value = (
            np.concatenate([shared[block, head, : prompt_length[block]], own[: clock + 1, block, head, sequence]])
            for shared, own in zip(prompt, (keys, values), strict=True)
        )
        weights = np.exp(queries[clock, block, head, sequence] @ key[-window:].T)
        expected = weights / weights.sum(-1, keepdims=True) @ value[-window:]
        np.testing.assert_allclose(found[clock, block, head, sequence], expected, atol=tolerance)


@pytest.mark.parametrize("length", [1, 2, 37, 64])
def test_on_a_gpu_each_token_of_a_row_reaches_the_embeddings_scatter_once_with_its_sum(length):
    rng = np.random.default_rng(length)
    tokens, incoming = rng.integers([[5], [1]], size=(2, length)), rng.normal(size=(2, length, 3)).astype(np.float32)
    pulled = jax.jit(lambda x: jax.vjp(lambda x: summed_in_order(x, tokens), x)[1](x)[0])(incoming)
    for row, found, given in zip(tokens, np.asarray(pulled), incoming, strict=True):
        for token in set(row):
            assert found[row == token].any(axis=1).sum() == 1
            np.testing.assert_allclose(found[row == token].sum(0), given[row == token].sum(0, float), atol=1e-5)
