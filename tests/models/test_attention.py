"""Each kernel against attention in float64 on whole sequences, with nothing packed. Pallas is interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxpo.models import attention
from jaxpo.models.attention import blocked, splash, triton
from jaxpo.models.attention.cached import Progress, attend_cached, empty_ring
from jaxpo.models.attention.sight import NO_WINDOW, KeyValue, Reach, Scoring, visible_tiles, whole_mask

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
    return Reach(jnp.array(position + [0] * left), jnp.array(end + list(range(len(end) + 1, size + 1)))), sequences


def plain(query, key, value, sequences, window, cap):
    attended = np.zeros(query.shape)
    for indices in filter(None, sequences):
        scores = np.einsum("kqrh,kph->krqp", query[:, indices], key[:, indices], optimize=True)
        distance = np.subtract.outer(*[np.arange(len(indices))] * 2)
        scores = np.where(
            (distance >= 0) & (distance < window), cap * np.tanh(scores / cap) if cap else scores, -np.inf
        )
        attended[:, indices] = (special.softmax(scores, axis=-1) @ value[:, None, indices]).swapaxes(1, 2)
    return attended


def densely(scoring, query, new, reach, window):
    return attention.attend_densely(scoring, *jax.tree.map(lambda a: a[None], (reach, query, new)), window)[0]


KERNELS = {
    "dense": (densely, 256),
    "blocked": (blocked.attend_row, 5 * blocked.TILE),
    "splash": (functools.partial(splash.attend_row, interpret=True), 2 * splash.TILE),
    "triton": (lambda *given: triton.attend_row(*given, True), 5 * triton.TILE),
}


@pytest.mark.parametrize(("window", "cap"), [(NO_WINDOW, None), (40, 3.0)])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_match_whole_sequences(name, window, cap):
    (kernel, size), rng = KERNELS[name], np.random.default_rng(window)
    reach, sequences = packed(rng, size)
    shapes = (HEADS, size, REPEATS, WIDTH), (HEADS, size, WIDTH), (HEADS, size, WIDTH)
    inputs, incoming = [0.7 * rng.normal(size=shape) for shape in shapes], rng.normal(size=shapes[0])

    @jax.jit
    def both(*inputs):
        attended, backward = jax.vjp(
            lambda query, *new: kernel(Scoring("float32", cap), query, KeyValue(*new), reach, jnp.int32(window)),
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
        reach, _ = packed(np.random.default_rng(seed), 512)
        needed = np.asarray(whole_mask(reach, window)).reshape(32, 16, 32, 16).any(axis=(1, 3))
        visited = np.asarray(visible_tiles(reach, window, 16))
        assert (visited >= needed).all() and visited.sum() < 1.5 * needed.sum()


def test_the_memory_of_long_rows_grows_in_proportion_to_their_length():
    def scratch(size):
        def total(query, new, reach):
            return blocked.attend_row(Scoring("float32", None), query, new, reach, jnp.int32(NO_WINDOW)).sum()

        keys, index = jnp.zeros((HEADS, size, WIDTH)), jnp.arange(size)
        given = jnp.zeros((HEADS, size, REPEATS, WIDTH)), KeyValue(keys, keys), Reach(index, index)
        return jax.jit(jax.grad(total, (0, 1))).lower(*given).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 8.5 * scratch(2048) and scratch(16384) < 16384**2 / 2


@pytest.mark.parametrize(
    ("fault", "warning"),
    [(lambda attended: attended, None), (lambda attended: 2 * attended, "off by 100%"), (len, "failed")],
)
def test_a_kernel_is_tried_on_the_machine_before_it_is_used(monkeypatch, caplog, fault, warning):
    monkeypatch.setattr(triton, "attend_row", lambda *given: fault(blocked.attend_row(*given)))
    chosen = attention.checked.__wrapped__("triton", Scoring("bfloat16", None), 16)
    assert (
        (chosen, caplog.text) == ("triton", "") if warning is None else chosen == "blocked" and warning in caplog.text
    )


def test_each_platform_gets_its_kernel_where_that_suits():
    cases = [("tpu", "bfloat16", 96), ("gpu", "bfloat16", 128), ("gpu", "bfloat16", 96), ("tpu", "float32", 128)]
    assert [attention.kernel_for(*case) for case in cases] == ["splash", "triton", "blocked", "blocked"]
    assert attention.kernel_for("cpu", "bfloat16", 128) == "blocked"


@pytest.mark.parametrize("branch", ["cpu", "default"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_decoding_from_the_ring_is_attention_on_every_platform(monkeypatch, branch, dtype, tolerance):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, **branches: branches[branch](*given))
    rng, steps = np.random.default_rng(0), 70
    queries, (keys, values) = rng.normal(size=(steps, 1, 2, 3, 2, 8)) / 3, rng.normal(size=(2, steps, 1, 2, 3, 8))
    prompt = KeyValue(*rng.normal(size=(2, 1, 2, 5, 8)))

    def step(ring, given):
        clock, query, new = given
        progress = Progress(clock, clock[None], jnp.array([4]))
        return attend_cached(Scoring(dtype, None), progress, prompt, ring, query, new, NO_WINDOW)[::-1]

    _, found = jax.lax.scan(
        step, empty_ring(1, 2, 3, steps, 8, dtype), (np.arange(steps), queries, KeyValue(keys, values))
    )
    for clock, head, sequence in np.ndindex(steps, 2, 3):
        key, value = (
            np.concatenate([shared[0, head, :4], own[: clock + 1, 0, head, sequence]])
            for shared, own in zip(prompt, (keys, values), strict=True)
        )
        weights = np.exp(queries[clock, 0, head, sequence] @ key.T)
        expected = weights / weights.sum(-1, keepdims=True) @ value
        np.testing.assert_allclose(np.asarray(found)[clock, 0, head, sequence], expected, atol=tolerance)
