import collections
import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxpo
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.models import cost
from jaxpo.rollout import generate as generation
from jaxpo.rollout.layout import padded_length, plan_layout
from jaxpo.rollout.sampler import draw
from tests import helpers

STOPS = tuple(range(2, 22))
CONTEXTS = [(5, 6, 7, 8, 9, 10)] * 4 + [(30,)] * 4


def sample(model, contexts=CONTEXTS, seed=0, first_id=0, step=1, slots=None, **settings):
    groups = [contexts.index(context) for context in contexts]
    ids = [(step, first_id + i) for i in range(len(contexts))]
    sampling = jaxpo.Sampling(**{"max_new_tokens": 8} | settings)
    cache_length = max(8, sampling.max_new_tokens)
    return generation.generate(
        model, ByteTokenizer(), contexts, groups, ids, sampling, jax.random.key(seed), cache_length, slots
    )


def as_batch(turns):
    return jaxpo.to_batch(
        [dataclasses.replace(helpers.episode(i // 4, [0], [0]), turns=(t,)) for i, t in enumerate(turns)]
    )


@pytest.fixture(scope="module")
def model():
    return helpers.small_model(stop_ids=STOPS)


@pytest.mark.parametrize("vocabulary", [7, 37, 64, 88])
def test_two_stage_draws_follow_the_softmax(vocabulary):
    logits = np.random.default_rng(0).normal(size=vocabulary).astype(np.float32)
    tokens, logp, entropy = jax.jit(jax.vmap(lambda key: draw(key, logits, False)))(
        jax.random.split(jax.random.key(0), 40_000)
    )
    expected = special.softmax(logits.astype(float))
    assert stats.chisquare(np.bincount(tokens, minlength=vocabulary), 40_000 * expected).pvalue > 1e-3
    np.testing.assert_allclose(logp, np.log(expected)[tokens], atol=1e-5)
    np.testing.assert_allclose(entropy, stats.entropy(expected), atol=1e-5)


def test_greedy_takes_the_largest_logit_even_outside_the_heaviest_stretch():
    assert draw(jax.random.key(0), np.array([1, 1, 1, 1, -9, 1.1, -9, -9, -9], np.float32), True)[0] == 5


@pytest.mark.parametrize("slots", [None, 4])
def test_leaving_finished_sequences_out_of_the_products_changes_no_sample(model, monkeypatch, slots):
    whole = sample(model, slots=slots)
    monkeypatch.setattr(cost, "is_worth_shrinking", lambda *_: True)
    shrunk = sample(model._replace(architecture=dataclasses.replace(model.architecture, memory=2**33)), slots=slots)
    lengths = sorted(len(turn.ids) for turn in whole)
    assert lengths[3] < lengths[-1] and [turn.ids for turn in shrunk] == [turn.ids for turn in whole]
    helpers.assert_close([turn.logp for turn in shrunk], [turn.logp for turn in whole])


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.5}, {"temperature": 0.0}, {"temperature": 1.4, "min_new_tokens": 5}]
)
def test_sampler_and_trainer_log_probs_agree(model, settings):
    batch = as_batch(sample(model, **settings))
    np.testing.assert_allclose(helpers.logp(model, batch) * batch.mask, batch.columns["sampler_logp"], atol=2e-5)
    assert batch.columns["sampler_logp"].min() < -0.5


def test_they_nearly_agree_in_bfloat16_which_is_near_float32(model):
    half = helpers.small_model(stop_ids=STOPS, dtype="bfloat16")
    batch = as_batch(sample(half))
    trainer = helpers.logp(half, batch) * batch.mask
    np.testing.assert_allclose(trainer, batch.columns["sampler_logp"], atol=0.05)
    assert 1e-4 < np.abs(trainer - helpers.logp(model, batch) * batch.mask).max() < 0.1


def test_any_stop_token_ends_a_turn_and_is_kept(model):
    turns = [turn for seed in range(6) for turn in sample(model, seed=seed)]
    for turn in turns:
        assert not set(turn.ids[:-1]) & set(STOPS)
        assert turn.finish == ("stop" if turn.ids[-1] in STOPS else "length")
        assert len(turn.ids) == len(turn.logp) and (turn.finish == "stop" or len(turn.ids) == 8)
        assert len(turn.text) == len(turn.ids) - (turn.finish == "stop")
    assert len({turn.ids[-1] for turn in turns if turn.finish == "stop"}) > 3
    assert any(turn.finish == "length" for turn in turns)


def test_stop_tokens_are_banned_until_the_minimum_length(model):
    assert min(len(turn.ids) for seed in range(6) for turn in sample(model, seed=seed, min_new_tokens=5)) == 6


def test_a_lower_limit_cuts_the_same_samples_short(model):
    for short, whole in zip(sample(model, max_new_tokens=3), sample(model), strict=True):
        assert short.ids == whole.ids[:3] and (short.finish == "stop") == (short.ids[-1] in STOPS)


@pytest.fixture
def runs(monkeypatch):
    """What each call of the sampler returned."""
    runs, real = [], generation.sample_blocks
    monkeypatch.setattr(generation, "sample_blocks", lambda *a: runs.append(real(*a)) or runs[-1])
    return runs


def test_the_loop_exits_once_every_sequence_has_stopped(model, runs):
    turns = sample(model, CONTEXTS[:7], max_new_tokens=200)
    assert runs[0][1] == max(len(turn.ids) for turn in turns) < 100


@pytest.mark.parametrize(
    ("mesh", "prompt", "cache_length"),
    [
        pytest.param({}, 3, 150, marks=pytest.mark.integration),
        pytest.param(helpers.CUBE, 3, 12, marks=pytest.mark.slow),
        pytest.param({}, 20, 8, marks=pytest.mark.slow),
    ],
)
def test_refilled_slots_give_the_same_samples_in_fewer_rounds(runs, mesh, prompt, cache_length):
    windowed = dataclasses.replace(helpers.SMALL, window=5, sliding_layers=(1,))
    model = helpers.small_model(mesh, stop_ids=STOPS[: 2 if cache_length > 100 else 20], config=windowed)
    shards = 4 if mesh else 1
    contexts = [
        tuple(range(30 + group, 30 + group + prompt - group % 3)) for group in range(4 * shards) for _ in "abcd"
    ]
    expected = sample(model, contexts, max_new_tokens=cache_length)
    found = sample(model, contexts, max_new_tokens=cache_length, slots=4)
    assert [turn.ids for turn in found] == [turn.ids for turn in expected]
    batch = as_batch(found)
    np.testing.assert_allclose(helpers.logp(model, batch), batch.columns["sampler_logp"], atol=5e-5)
    in_fixed_batches = np.reshape([len(turn.ids) for turn in found], (shards, 4, 4)).max(axis=(0, 2)).sum()
    assert len(runs) == 2 and runs[1][1] > cache_length  # so the ring has gone round
    assert runs[1][1] < in_fixed_batches if prompt < cache_length else runs[1][1] == in_fixed_batches


@pytest.mark.parametrize(
    ("kernel", "mesh"), [("gathered", {}), pytest.param("cudnn", helpers.CUBE, marks=pytest.mark.integration)]
)
def test_a_gpus_cache_gives_the_same_samples_when_its_slots_are_refilled(monkeypatch, kernel, mesh):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.dot_product_attention", helpers.like_cudnn)
    settings = {"stop_ids": STOPS, "config": dataclasses.replace(helpers.SMALL, window=5, sliding_layers=(1,))}
    contexts = [tuple(range(30 + group, 31 + group + group % 5)) for group in range(16) for _ in "ab"]
    expected = sample(helpers.small_model(**settings), contexts)
    found = sample(helpers.small_model(mesh, kernel=kernel, **settings), contexts, slots=4 if mesh else 16)
    assert [turn.ids for turn in found] == [turn.ids for turn in expected]
    helpers.assert_close([turn.logp for turn in found], [turn.logp for turn in expected])


@pytest.mark.parametrize("mesh", [{}, pytest.param(helpers.CUBE, marks=pytest.mark.integration)])
def test_prompts_that_are_read_in_parts_have_the_same_keys_and_values(mesh):
    whole, tokens = helpers.small_model(mesh), np.random.default_rng(0).integers(100, size=(20, 8))
    cramped = dataclasses.replace(whole.architecture, memory=2**17 if mesh else 2**19)
    assert cost.prefill_rows(cramped, 8) == (3 if mesh else 8)  # which do not divide a shard's prompts

    def prefilled(architecture):
        return jax.jit(lambda params: architecture.bind(params).prefill(tokens, np.full(20, 8)))(whole.params)

    helpers.assert_close(prefilled(cramped), prefilled(whole.architecture))


@pytest.mark.integration
def test_what_does_not_fit_the_memory_is_sampled_in_parts(model, runs):
    cramped = model._replace(architecture=dataclasses.replace(model.architecture, memory=2**16))
    contexts = [(30 + group, 7) for group in range(4) for _ in "ab"]
    assert [turn.ids for turn in sample(cramped, contexts)] == [turn.ids for turn in sample(model, contexts)]
    assert [samples.tokens[..., 0].size for samples, _, _ in runs] == [4, 4, 8]


def test_seeds_steps_and_group_members_all_differ_and_a_rerun_repeats():
    uniform = helpers.small_model(stop_ids=STOPS, scale=0.0)

    def outputs():
        settings = {"max_new_tokens": 16, "min_new_tokens": 16}
        return [
            t.ids
            for seed in (0, 1)
            for step in (1, 2)
            for t in sample(uniform, CONTEXTS[:4], seed, step=step, **settings)
        ]

    assert len(set(outputs())) == 16
    assert outputs() == outputs()


def test_samples_do_not_depend_on_the_mesh_or_on_the_rest_of_the_batch(model):
    expected = sample(model)
    sharded = sample(helpers.small_model(helpers.CUBE, stop_ids=STOPS))
    assert [turn.ids for turn in sharded] == [turn.ids for turn in expected]
    helpers.assert_close([turn.logp for turn in sharded], [turn.logp for turn in expected])
    assert [turn.ids for turn in sample(model, CONTEXTS[5:], first_id=5)] == [turn.ids for turn in expected[5:]]


def test_a_broken_model_is_reported_instead_of_sampled_from(model):
    broken = model._replace(params=model.params | {"final_norm": model.params["final_norm"] * np.nan})
    with pytest.raises(jaxpo.InputError, match="not finite"):
        sample(broken)


@pytest.mark.parametrize("seed", range(30))
def test_a_layout_holds_every_sequence_once_beside_its_own_prompt(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(5, size=rng.integers(1, 40)).tolist()
    prompts = [tuple(range(group + 1, 3 * group + 2 + rng.integers(2))) for group in groups]
    shards, most = int(rng.choice([1, 2, 4])), int(rng.integers(1, 20))
    layout = plan_layout(prompts, groups, 8, shards, most)
    assert len(layout.rows) == shards and layout.at_once * layout.rows.shape[2] <= most
    assert collections.Counter(layout.rows[layout.rows >= 0].tolist()) == collections.Counter(range(len(groups)))
    for (shard, turn, _), row in np.ndenumerate(layout.rows):
        tokens, length, last = (part[shard, layout.prompt[shard, turn]] for part in layout.prompts)
        assert row < 0 or (*tokens[:length], last) == prompts[row]
    values = rng.normal(size=(len(groups), 3))
    np.testing.assert_array_equal(layout.unpack(layout.pack(values)), values)


def test_a_group_shares_one_copy_of_its_prompt():
    layout = plan_layout([(1,) * 128] * 8 + [(2,) * 128] * 8, [0] * 8 + [1] * 8, 64, shards=1, slots=16)
    assert layout.prompts.tokens.size + layout.rows.size * 64 == 1280


def test_uneven_groups_take_few_shapes():
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(100):
        groups = np.repeat(np.arange(8), 4 + rng.choice([0, 4, 8, 12], 8)).tolist()
        shapes.add(plan_layout([(g,) * 100 for g in groups], groups, 64, shards=1, slots=256).rows.shape)
    assert len(shapes) <= 4


def test_buckets_are_few_and_tight():
    assert all(length <= padded_length(length) <= max(16, 1.5 * length) for length in range(1, 5000))
    assert len({padded_length(length) for length in range(1, 4097)}) == 18
