"""Top-k, top-p, min-p and stop strings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpo
from jaxpo import Sampling, Term, losses
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.models.truncation import Truncation
from jaxpo.rollout import stops
from jaxpo.rollout.generate import generate
from tests import helpers

CONTEXTS, GROUPS, IDS = [(5, 17, 3)] * 4, [0] * 4, [(1, n) for n in range(4)]


def sampled(model, sampling, contexts=CONTEXTS, **more):
    return generate(model, ByteTokenizer(), contexts, GROUPS, IDS, sampling, jax.random.key(0), 8, **more)


def as_batch(turns):
    return jaxpo.to_batch([dataclasses.replace(helpers.episode(0, [0], [0]), turns=(turn,)) for turn in turns])


@pytest.mark.parametrize(
    "rule", [Truncation(7), Truncation(top_p=0.8), Truncation(min_p=0.1), Truncation(20, 0.9, 0.02)]
)
def test_the_kept_tokens_are_those_of_transformers(rule):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = 3 * np.random.default_rng(0).normal(size=(50, 200)).astype(np.float32)
    expected = torch.tensor(logits)
    for kind, value in zip(("TopK", "TopP", "MinP"), rule, strict=True):
        if value is not None:
            expected = getattr(transformers, f"{kind}LogitsWarper")(value)(None, expected)
    np.testing.assert_array_equal(rule.kept(jnp.asarray(logits)), expected.isfinite())


@pytest.mark.parametrize("mesh", [None, pytest.param(helpers.CUBE, marks=pytest.mark.integration)])
def test_sampler_and_trainer_give_the_probability_among_the_kept_tokens(mesh):
    model = helpers.small_model(mesh)
    turns = sampled(model, Sampling(8, 8, temperature=0.8, top_k=4, top_p=0.7))
    batch = as_batch(turns)
    logits = helpers.logp(model, batch, "hidden").astype(np.float64) @ np.asarray(model.params["embedding"]).T / 0.8
    logits[..., 2] = -np.inf
    ranked = np.sort(np.exp(logits))[..., ::-1][..., :4]
    sizes = 1 + (ranked.cumsum(-1) < 0.7 * ranked.sum(-1, keepdims=True)).sum(-1)
    kept = np.where(np.arange(4) < sizes[..., None], ranked, 0)
    expected = np.take_along_axis(logits, batch.tokens[..., None], -1)[..., 0] - np.log(kept.sum(-1))
    shares = kept / kept.sum(-1, keepdims=True)
    entropy = -(shares * np.log(np.maximum(shares, 1e-300))).sum(-1)

    np.testing.assert_array_equal(batch.support, sizes)
    assert len(np.unique(sizes)) > 1
    helpers.assert_close((batch.columns["sampler_logp"], helpers.logp(model, batch)), (expected, expected))
    helpers.assert_close(np.array([turn.entropy for turn in turns]), entropy)


def test_a_token_that_had_no_rival_has_no_gradient():
    model = helpers.small_model()
    metrics, gradients = helpers.loss_and_gradient(
        model, as_batch(sampled(model, Sampling(8, top_k=1))), [Term("t", losses.sft)]
    )
    assert metrics["loss"] == 0 and max(np.abs(own).max() for own in jax.tree.leaves(gradients)) < 1e-6


@pytest.mark.integration
def test_in_training_the_ratio_is_1_and_the_reference_is_whole(rows_file, tmp_path):
    options = {"top_k": 10, "importance_cap": 2, "kl": 0.1, "kl_estimator": "kl_k1", "steps": 1}
    (line,) = helpers.train("grpo", rows_file, tmp_path / "run", **options).metrics
    assert line["sampler_gap"] < 1e-5 and line["policy/factor"] == pytest.approx(1, abs=1e-5)
    assert line["entropy"] == pytest.approx(np.log(10), abs=0.1)
    assert (
        2 < line["loss/kl"] < np.log(262 / 10)
    )  # a random model's ten likeliest tokens hold a little over their share


class Pieces(ByteTokenizer):
    """Tokens of several letters, so that a stop string starts and ends inside them."""

    TEXTS = ("a", "b", "ab", "ba", "aab", "c", "", "bca")
    vocab_size = len(TEXTS)

    def encode(self, text, *, start):
        return tuple(map(self.TEXTS.index, text))

    def decode(self, ids):
        return "".join(self.TEXTS[token] for token in ids)

    spell = decode


@pytest.mark.parametrize("texts", [("abab",), ("aaa", "bc", "cab"), ("baab", "aabb")])
def test_the_table_finds_the_first_stop_where_a_search_of_the_text_does(texts):
    tokenizer, rng = Pieces(), np.random.default_rng(0)
    table = stops.stop_table(texts, tokenizer, 10)
    for ids in map(tuple, rng.integers(8, size=(200, 6)).tolist()):
        ends = [n for n in range(1, 7) if any(text in tokenizer.decode(ids[:n]) for text in texts)]
        by_table = [
            n for n in range(1, 7) if table[stops.state_after(table, ids[: n - 1]), ids[n - 1]] == stops.MATCHED
        ]
        assert by_table[:1] == ends[:1]
        assert stops.length_until_stop(texts, tokenizer, (), ids) == min(ends, default=None)


def test_a_completion_ends_with_its_stop_string_also_in_a_branch():
    model = helpers.small_model()
    whole = sampled(model, Sampling(8))
    stop = whole[0].text[2:4]
    cut = sampled(model, Sampling(8, stop=stop))
    assert (cut[0].ids, cut[0].logp, cut[0].text, cut[0].finish) == (
        whole[0].ids[:4],
        whole[0].logp[:4],
        whole[0].text[:4],
        "stop",
    )
    assert [turn for turn in cut if stop not in turn.text] == [turn for turn in whole if stop not in turn.text]

    first = sampled(model, Sampling(8))[0].text[0]
    branch = sampled(model, Sampling(8, stop=chr(CONTEXTS[0][-1]) + first), written=[1] * 4)
    assert (len(branch[0].ids), branch[0].finish) == (1, "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0}, "--top-p"),
        ({"top_k": 0}, "--top-k"),
        ({"min_p": 2}, "--min-p"),
        ({"stop": "a,,b"}, "empty text"),
        ({"stop": "<|user|>"}, "--stop-ids"),
        ({"stop": "a", "min_new_tokens": 2}, "cannot ban"),
    ],
)
def test_bad_settings_are_refused(rows_file, tmp_path, no_loading, options, message):
    with pytest.raises(jaxpo.InputError, match=message):
        helpers.train("grpo", rows_file, tmp_path / "run", **options)
