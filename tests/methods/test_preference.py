"""DPO, KTO and reward models: the arrays that pair losses get, the reference cache, and bad pairs."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, Term, losses
from jaxpo.context.setup import Setup
from jaxpo.data import preferences
from jaxpo.metrics.statistics import clustered_mean_and_error, concordance
from jaxpo.training import forward, reference_cache
from tests import helpers


def paired_batch(seed=0, count=5):
    rng = np.random.default_rng(seed)
    episodes = []
    for group in range(count):
        prompt = rng.integers(100, size=rng.integers(1, 10)).tolist()
        episodes += [helpers.episode(group, prompt, rng.integers(100, size=rng.integers(1, 9)).tolist()) for _ in "ab"]
    batch = dataclasses.replace(jaxpo.to_batch(episodes), paired=True)
    return batch.with_columns(ref_logp=-rng.random(batch.mask.shape) - 4, weight=np.repeat(rng.random(count), 2))


def mixed(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp, rejected_length, chosen_token_logp, weight):
    loss = losses.dpo(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp)
    return weight * loss + chosen_token_logp[:, 0] / rejected_length, {"length": rejected_length}


def test_a_pair_loss_gets_each_sides_sums_and_the_mean_is_over_pairs():
    model, batch = helpers.small_model(), paired_batch()
    metrics, _ = helpers.loss_and_gradient(model, batch, [Term("main", mixed)])
    logp = helpers.logp(model, dataclasses.replace(batch, paired=False, group=np.arange(10))).astype(np.float64)
    ratio = np.where(batch.mask, logp - batch.columns["ref_logp"], 0).sum(axis=1)
    lengths = batch.mask.sum(axis=1)
    each = batch.columns["weight"][::2] * np.log1p(np.exp(-0.1 * (ratio[::2] - ratio[1::2])))
    assert metrics["loss"] == pytest.approx(np.mean(each + logp[::2, 0] / lengths[1::2]), rel=1e-5)
    assert metrics["main/length"] == pytest.approx(lengths[1::2].mean())


@pytest.mark.parametrize(("mesh", "size"), [({}, 2), pytest.param(helpers.CUBE, 1, marks=pytest.mark.slow)])
def test_micro_batches_and_meshes_never_split_a_pair_or_change_the_update(mesh, size):
    batch, terms = paired_batch(), [Term("main", mixed)]
    whole = helpers.loss_and_gradient(helpers.small_model(), batch, terms)
    helpers.assert_close(helpers.loss_and_gradient(helpers.small_model(mesh), batch, terms, size), whole)


def test_a_pairs_prompt_is_computed_once():
    batch = paired_batch()
    _, stack, _ = forward.pack_loss(helpers.small_model().architecture, batch, [Term("m", mixed)], 1, None, 1)
    computed = stack.micro_batches.packed.source.max() + 1
    assert computed == sum(len(prompt) - 1 for prompt in batch.prompts[::2]) + batch.mask.sum()


def test_a_pair_alone_has_the_same_bits_in_any_batch():
    model, batch = helpers.small_model(), paired_batch()
    together = forward.inspect_pairs_alone(model, batch, "logp")
    apart = forward.inspect_pairs_alone(model, batch.take(np.array([6, 7, 2, 3])), "logp")
    np.testing.assert_array_equal(apart, together[[6, 7, 2, 3]])
    np.testing.assert_allclose(together[batch.mask], helpers.logp(model, batch)[batch.mask], atol=1e-4)


def test_the_cache_is_keyed_by_weights_and_ids(tmp_path):
    model, batch, calls = helpers.small_model(), paired_batch(), []

    def logp(model, batch):
        digest = reference_cache.weights_digest(model)
        return reference_cache.cached_logp(
            tmp_path, digest, model.architecture, lambda: calls.append(1) or model, batch
        )

    first = logp(model, batch)
    padded = dataclasses.replace(batch, tokens=np.where(batch.mask, batch.tokens, 9)).take(np.array([4, 5, 0, 1]))
    np.testing.assert_array_equal(logp(model, padded), first[[4, 5, 0, 1]])
    assert len(calls) == 1
    logp(model, dataclasses.replace(batch, tokens=(batch.tokens + 1) % 100))
    assert len(calls) == 2
    nudged = model.params["embedding"].at[3, 3].set(jnp.nextafter(model.params["embedding"][3, 3], 9))
    logp(model._replace(params=model.params | {"embedding": nudged}), batch)
    logp(model._replace(params=model.params | {"embedding": model.params["embedding"][::-1]}), batch)
    assert len(calls) == 4


def test_dpo_starts_at_ln_2_and_a_cached_run_never_loads_the_reference(tmp_path, pairs_file, held_pairs, monkeypatch):
    options = {"steps": 3, "eval_data": held_pairs}
    first = helpers.train("dpo", pairs_file, tmp_path / "first", **options)
    assert first.curve("loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert first.curve("eval/accuracy") == {0: 0.5, 3: 1.0}
    assert {"rows": 5, "accuracy": 1.0}.items() <= jaxpo.evaluate(first, mesh="data=1").items()
    uncached = helpers.train("dpo", pairs_file, tmp_path / "uncached", reference_cache="none", **options)
    monkeypatch.setattr(Setup, "load_reference", lambda self: pytest.fail("the reference was loaded"))
    helpers.assert_same_run(helpers.train("dpo", pairs_file, tmp_path / "again", **options), first)
    helpers.assert_same_run(uncached, first)


def test_a_damaged_cache_costs_a_warning_and_is_left_alone(tmp_path, pairs_file, caplog):
    damaged = tmp_path / "cache" / "reference-v1.sqlite"
    damaged.parent.mkdir()
    damaged.write_text("not a database" * 100)
    run = helpers.train("dpo", pairs_file, tmp_path / "run", steps=2, reference_cache=damaged.parent)
    assert run.curve("loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert caplog.text.count("cannot be used") == 1 and damaged.read_text() == "not a database" * 100


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dpo_smoothed", "dpo_normalized", "ipo", "ipo_normalized", "hinge", "simpo", "orpo"])
def test_every_pair_loss_lowers_its_own_held_out_value(tmp_path, pairs_file, held_pairs, loss):
    curve = helpers.train("dpo", pairs_file, tmp_path / "run", steps=5, loss=loss, lr=1e-4, eval_data=held_pairs).curve
    assert curve("eval/loss")[5] < curve("eval/loss")[0] and min(curve("grad_norm").values()) > 0


def said(role, content):
    return {"role": role, "content": content}


ASKED = [said("user", "Hi")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, ("The sky is", " blue", " black")),
        ({"chosen": "Say a b", "rejected": "Say a b c"}, ("Say a", " b", " b c")),
        (
            {"prompt": "Hi", "chosen": [*ASKED, said("assistant", "a")], "rejected": [*ASKED, said("assistant", "b")]},
            (ASKED, [said("assistant", "a")], [said("assistant", "b")]),
        ),
        (
            {
                "prompt": [said("system", "S")],
                "chosen": [*ASKED, said("assistant", "a")],
                "rejected": [*ASKED, said("assistant", "b")],
            },
            ([said("system", "S"), *ASKED], [said("assistant", "a")], [said("assistant", "b")]),
        ),
        ({"prompt": "P", "chosen": "same a", "rejected": "same b"}, ("P", "same a", "same b")),
    ],
)
def test_an_implicit_prompt_is_the_common_start(row, expected):
    found = preferences.with_own_prompt(row)
    assert (found["prompt"], found["chosen"], found["rejected"]) == expected


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        ("dpo", {"prompt": "p", "chosen": "a", "rejected": "a"}, "'chosen' equals 'rejected'"),
        ("reward", {"prompt": "p", "chosen": "a", "rejected": ""}, "column 'rejected' is empty"),
        ("dpo", {"prompt": "p", "chosen": " \n", "rejected": "a"}, "column 'chosen' is empty"),
        ("dpo", {"prompt": ASKED, "chosen": [said("assistant", "")], "rejected": "a"}, "column 'chosen' is empty"),
        ("dpo", {"prompt": ASKED, "chosen": [said("assistant", "a")], "rejected": "a"}, "the same tokens"),
        ("dpo", {"prompt": "p", "chosen": None, "rejected": "a"}, "column 'chosen' must be text"),
        ("dpo", {"prompt": "p", "winner": "a", "rejected": "b"}, "Try --columns chosen=winner"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "give their 'prompt'"),
        ("dpo", {"prompt": "p", "chosen": "a", "rejected": "b" * 5000}, "too long"),
        ("kto", {"prompt": "p", "completion": "a", "label": "good"}, "'label' must be true or false"),
        ("kto", {"prompt": "p", "completion": "a"}, "no column 'label'"),
    ],
)
def test_a_bad_row_is_refused_by_line_before_the_weights_load(tmp_path, no_loading, method, row, expected):
    data = helpers.write_rows(tmp_path / "rows.jsonl", [helpers.PAIRS[0], row])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{expected}"):
        helpers.train(method, data, tmp_path / "run")


def test_an_overlong_pair_is_dropped_whole_and_counted(tmp_path):
    data = helpers.write_rows(tmp_path / "rows.jsonl", [*helpers.PAIRS, {**helpers.PAIRS[0], "rejected": "b" * 99}])
    run = helpers.train("dpo", data, tmp_path / "run", steps=0, max_length=32, overlong="drop")
    record = json.loads((run.path / "config.json").read_text())
    assert (record["rows"], record["dropped_rows"]) == ({"train": 5}, {"train": 1})


def test_ktos_baseline_is_the_whole_batchs_mean_on_mismatched_rows(tmp_path):
    rows = [{"prompt": p, "completion": c, "label": n == 0} for n, (p, c) in enumerate([("1+2=", "3"), ("7+7=", "31")])]
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)

    def reporting(logp, ref_logp, mask, label, kl_baseline):
        return -logp.sum(axis=1) + 0 * losses.kto(logp, ref_logp, mask, label, kl_baseline), {"baseline": kl_baseline}

    method = jaxpo.methods.kto(loss=reporting)
    ctx = helpers.setup(method, data, micro_batch_size=1)
    state, _, first = method.step(method.init(ctx), ctx.at(1).tasks, ctx.at(1))
    now = ctx.at(2).replace(learner=state.learner)
    crossed = jaxpo.to_batch([helpers.episode(0, b"1+2=", [*b"31", 256]), helpers.episode(1, b"7+7=", [*b"3", 256])])
    expected = np.where(crossed.mask, now.inspect(crossed) - now.inspect(crossed, model="ref"), 0).sum() / 2
    assert first["kto/baseline"] == 0 and expected > 0.1
    assert method.step(state, now.tasks, now)[2]["kto/baseline"] == pytest.approx(expected, rel=1e-4)


def test_a_reward_run_scores_as_it_was_trained_and_serves_as_a_reward(tmp_path, pairs_file, held_pairs, rows_file):
    model = helpers.train("reward", pairs_file, tmp_path / "model", steps=3, eval_data=held_pairs)
    assert model.curve("loss")[1] == pytest.approx(math.log(2)) and model.curve("eval/accuracy")[0] == 0.5
    scores = helpers.scores_by(model, [(row["prompt"], row["chosen"]) for row in helpers.HELD_PAIRS], rows_file)
    assert np.mean(scores) == pytest.approx(model.curve("eval/chosen_score")[3], abs=1e-5) and np.ptp(scores) > 1e-3
    assert helpers.scores_by([model, "brevity"], [("1+2=", "3" * 5000), ("1+2=", "")], rows_file)[0] is None

    run = helpers.train("grpo", rows_file, tmp_path / "run", steps=1, reward=f"2*{model.path}")
    assert run.curve("reward")[1] == pytest.approx(2 * run.curve("reward/model")[1]) and run.curve("grad_norm")[1] > 0
    with pytest.raises(InputError, match="is not a reward model"):
        helpers.train("grpo", rows_file, tmp_path / "other", reward=run)
    with pytest.raises(InputError, match="cannot write text"):
        helpers.train("grpo", rows_file, tmp_path / "other", model=model)
    helpers.train("reward", pairs_file, model.path, steps=4, eval_data=held_pairs)
    with pytest.raises(InputError, match=r"the content of the model .* has changed"):
        helpers.train("grpo", rows_file, run.path, steps=2, reward=f"2*{model.path}")


@pytest.mark.slow
def test_a_reward_model_reads_prompts_as_it_was_trained_to(tmp_path, pairs_file, held_pairs, rows_file):
    model = helpers.train(
        "reward", pairs_file, tmp_path / "run", steps=2, eval_data=held_pairs, chat=True, system="Add"
    )
    scores = helpers.scores_by(model, [(row["prompt"], row["chosen"]) for row in helpers.HELD_PAIRS], rows_file)
    assert np.mean(scores) == pytest.approx(model.curve("eval/chosen_score")[2], abs=1e-5)


@pytest.mark.slow
def test_eval_measures_what_a_run_was_trained_on(tmp_path, held_file):
    def conversation(row, side):
        return [said("user", row["prompt"]), said("assistant", row[side])]

    both = [row | {side: conversation(row, side) for side in preferences.SIDES} for row in helpers.PAIRS]
    both = helpers.write_rows(tmp_path / "both.jsonl", [row | {"messages": row["chosen"]} for row in both])
    labelled = [row | {"label": n % 2} for n, row in enumerate(helpers.ROWS)]
    labelled = helpers.write_rows(tmp_path / "labelled.jsonl", labelled)
    for method, data, name in [("sft", both, "loss"), ("dpo", both, "accuracy"), ("kto", labelled, "auc")]:
        (held := data.with_suffix(".held")).write_text(data.read_text().replace("+", "&"))
        run = helpers.train(method, data, tmp_path / method, steps=1, eval_data=held)
        assert jaxpo.evaluate(run, mesh="data=1")[name] == pytest.approx(run.curve(f"eval/{name}")[1], abs=1e-5)
    assert list(jaxpo.evaluate(tmp_path / "dpo", data=held_file, mesh="data=1")) == ["rows", "loss"]


def test_errors_are_over_prompts_not_over_their_pairs():
    alone = clustered_mean_and_error("x", [0, 1, 1], "abc")
    assert (alone["x"], alone["x_stderr"]) == pytest.approx((2 / 3, np.std([0, 1, 1], ddof=1) / math.sqrt(3)))
    assert clustered_mean_and_error("x", [0, 1, 1] * 4, "abc" * 4) == pytest.approx(alone)


def test_concordance_counts_every_pair_whose_truths_differ():
    scores, truths = jax.device_get(jax.random.randint(jax.random.key(0), (2, 30), 0, 4))
    pairs = [(1 + np.sign(s - t)) / 2 for s, a in zip(scores, truths, strict=True) for t in scores[truths < a]]
    assert concordance(scores, truths) == pytest.approx(np.mean(pairs)) and concordance([1, 2], [1, 1]) is None
