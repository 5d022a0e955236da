import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.context.context import Context
from jaxpo.data.sources import Task
from jaxpo.methods.papers.rrpo import Projection, Strata, alignment, rrpo, score, set_contrastive
from jaxpo.methods.papers.rrpo.anchors import make_anchors, reference_ids
from jaxpo.methods.papers.rrpo.embedding import embed
from jaxpo.methods.papers.rrpo.head import fit, project, require_better_than_chance
from tests import helpers

END = 256
SIDE = np.array([[1, 1, -1, -1, 1], [-1, 0, 1, -1, 0], [1, 0, 0, -1, 0]])
WORDS = [{"prompt": f"{word[:3]}?", "completion": word} for word in ("abcd", "efgh", "ijklmnopqrst", "u", "vwxy")]
OWN = [{"prompt": f"{n}+{n}=", "positives": ["ab", "ac"], "negatives": ["x", "yz", "zz"][:n]} for n in (1, 2, 3)]
SMALL = {"group_size": 4, "max_new_tokens": 8}
FITTED = SMALL | {"strata": (0.5, "hint"), "quota": 1, "projection_prompts": 2, "projection_steps": 5}


def unit(*shape, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def alignment64(z, anchors, side, tau):
    distance = np.linalg.norm(anchors - z, axis=-1)
    positive, negative = (np.log(np.mean(np.exp(-distance[side == sign] / tau))) for sign in (1, -1))
    return positive - negative


def loss64(anchors, side, tau):
    total = 0.0
    for index in np.flatnonzero(side):
        if (size := (side == side[index]).sum()) > 1:
            s = alignment64(anchors[index], np.delete(anchors, index, 0), np.delete(side, index), tau)
            total += np.log1p(np.exp(-side[index] * s)) / size / 2
    return total


def slope(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) - function(x - step)) / 2e-6 for step in steps], x.shape)


value_and_gradient = jax.jit(
    jax.value_and_grad(lambda anchors, side, tau: set_contrastive(anchors, side, tau=tau).sum())
)


def test_alignment_matches_float64_in_value_and_finite_difference_gradient():
    z, anchors = unit(3, 4, seed=1), unit(3, 5, 4)

    def expected(z):
        return np.array([alignment64(*row, 0.2) for row in zip(z, anchors, SIDE, strict=True)])

    helpers.assert_close(alignment(z, anchors, SIDE, tau=0.2), expected(z))
    gradient = jax.grad(lambda z: alignment(z, anchors, SIDE, tau=0.2).sum())(z)
    helpers.assert_close(gradient, slope(lambda z: expected(z).sum(), z))


def test_the_loss_matches_float64_in_value_and_finite_difference_gradient():
    anchors = unit(3, 5, 4)

    def expected(anchors):
        return np.array([loss64(*row, 0.2) for row in zip(anchors, SIDE, strict=True)])

    helpers.assert_close(jax.jit(set_contrastive)(anchors, SIDE, tau=0.2), expected(anchors))
    helpers.assert_close(value_and_gradient(anchors, SIDE, 0.2)[1], slope(lambda a: expected(a).sum(), anchors))


@pytest.mark.parametrize("seed", range(5))
def test_nothing_scores_above_the_reference_however_near_its_corruptions_are(seed):
    reference = unit(8, seed=seed)
    wrong = reference + 0.2 * unit(3, 8, seed=seed + 10)
    anchors = np.array([reference, *wrong / np.linalg.norm(wrong, axis=1, keepdims=True)])
    away = reference - anchors[1:].mean(axis=0)
    z = np.array([reference, away / np.linalg.norm(away), *unit(500, 8, seed=seed + 20)])
    scores = alignment(z, np.tile(anchors, (len(z), 1, 1)), np.tile([1, -1, -1, -1], (len(z), 1)))
    assert scores.argmax() == 0


def test_padding_and_order_change_nothing():
    z, anchors, order = unit(3, 4, seed=1), unit(3, 5, 4), [3, 0, 4, 2, 1]
    moved = np.where(SIDE[..., None] == 0, np.nan, anchors)[:, order]
    helpers.assert_close(alignment(z, moved, SIDE[:, order], tau=0.2), alignment(z, anchors, SIDE, tau=0.2))
    loss, gradient = value_and_gradient(anchors, SIDE, 0.2)
    helpers.assert_close(value_and_gradient(moved, SIDE[:, order], 0.2), (loss, gradient[:, order]))
    assert not np.asarray(gradient)[SIDE == 0].any()


def test_an_empty_set_is_unscored_and_gradients_stay_finite():
    anchors, empty = unit(3, 5, 4), np.array([[1, 1, 0, 0, 1], [-1, 0, -1, 0, 0], [0, 0, 0, 0, 0]])
    assert np.isnan(alignment(unit(3, 4), anchors, empty, tau=0.2)).all()
    loss, gradient = value_and_gradient(anchors, empty, 0.2)
    assert loss == 0 and not np.any(gradient)
    assert np.isfinite(value_and_gradient(anchors, SIDE, 1e-4)[1]).all()
    assert np.isfinite(jax.grad(lambda head: project(head, np.zeros(4)).sum())(np.ones((4, 2)))).all()


def test_the_fit_finds_a_shared_direction_and_stops_early_on_noise():
    rng, side = np.random.default_rng(0), np.tile([1, 1, 1, -1, -1, -1], (32, 1))
    noise, start = rng.normal(size=(32, 6, 16)), rng.normal(size=(16, 8)).astype(np.float32) / 4
    how = Projection(projection_lr=0.01)
    head, found = fit(start, noise + 2 * side[..., None] * np.eye(16)[0], side, how)
    assert found["held_out_loss"] < found["untrained_held_out_loss"] / 2
    assert np.linalg.norm(head, axis=1).argmax() == 0
    head, found = fit(start, noise, side, how)
    assert found["steps"] < how.projection_steps - 50 and found["held_out_loss"] > 0.5
    kept = jax.jit(set_contrastive)(project(head, noise[24:]), side[24:]).mean()
    helpers.assert_close(kept, found["held_out_loss"])


def context(tmp_path, rows, **options):
    sampling, data = jaxpo.Sampling(8), helpers.write_rows(tmp_path / "rows.jsonl", rows)
    return helpers.setup(rrpo(sampling=sampling), data, **options).replace(sampling=sampling)


@pytest.fixture
def requests(monkeypatch):
    """Replaces sampling: every continuation is `!` and a stop. Holds the contexts that were asked for."""
    asked = []

    def sample(self, tasks, n=1, *, model="policy", **changes):
        assert model == "ref"
        asked.extend(task.prompt_ids for task in tasks)
        return [helpers.episode(task.id, task.prompt_ids, (ord("!"), END)) for task in tasks for _ in range(n)]

    monkeypatch.setattr(Context, "sample", sample)
    return asked


@pytest.mark.parametrize("chat", [False, True])
def test_each_stratum_fills_its_quota_on_both_sides_at_equal_lengths(tmp_path, requests, chat):
    ctx = context(tmp_path, WORDS, chat=chat)
    (anchors,) = make_anchors(ctx.data[:1], Strata(quota=3), ctx)
    positive, negative = ([ctx.tokenizer.decode(ids) for ids, side in anchors if side == sign] for sign in (1, -1))
    assert positive == ["a!"] * 3 + ["ab!"] * 3 + ["abc!"] * 3 + ["!"] * 3  # the hint is no part of its anchors
    assert list(map(len, negative)) == list(map(len, positive)) and not any("a" in text for text in negative)
    assert [len(ids) for ids in requests[::2]] == [len(ids) for ids in requests[1::2]]
    right, wrong = map(ctx.tokenizer.decode, requests[-2:])
    assert "abcd" in right and "abcd" not in wrong and "abc?" in wrong
    assert requests[-1][-1] == ctx.setup.encoder.prompt(ctx.data[0].row)[-1]


@pytest.mark.parametrize("share", [1.0, 0.9])
def test_an_anchor_that_holds_a_whole_reference_ends_as_that_does(tmp_path, requests, share):
    ctx = context(tmp_path, WORDS)
    long, short = make_anchors(ctx.data[2:4], Strata((share,), 1), ctx)
    assert (long[0], short[0]) == ((tuple(b"ijklmnop"), 1), ((*b"u", END), 1))
    assert short[1][0][1:] == (END,) and len(long[1][0]) == 8


def test_each_negative_anchor_has_a_wrong_reference_of_its_own(tmp_path, requests):
    ctx = context(tmp_path, WORDS)
    (anchors,) = make_anchors(ctx.data[:1], Strata((1,), 8), ctx)
    assert len({ids for ids, side in anchors if side < 0}) > 2 and not requests


def test_a_wrong_prefix_is_never_the_right_one_or_another_answer_to_the_prompt(tmp_path, requests):
    rows = [{"prompt": prompt, "completion": text} for prompt, text in [("a", "xxab"), ("b", "xxcd"), ("a", "zzzz")]]
    ctx = context(tmp_path, rows)
    (anchors,) = make_anchors(ctx.data[:1], Strata((0.5, 0.75), 1), ctx)
    assert [(ctx.tokenizer.decode(ids), side) for ids, side in anchors] == [("xxa!", 1), ("xxc!", -1)]


def test_a_corrupted_reference_differs_in_one_token_of_the_part_that_is_used(tmp_path, requests):
    ctx = context(tmp_path, WORDS)
    make_anchors(ctx.data, Strata(wrong_reference="corrupted"), ctx)
    changed = [np.not_equal(right, wrong).sum() for right, wrong in zip(requests[::2], requests[1::2], strict=True)]
    assert changed == [1] * 8 * len(WORDS)


def test_a_reference_may_be_text_messages_or_the_end_of_a_conversation(tmp_path):
    question, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "yes"}
    rows = [{"prompt": [question], "completion": text} for text in ("yes", [answer])]
    ctx = context(tmp_path, [*rows, {"messages": [question, answer]}])
    assert {reference_ids(task.row, ctx.setup.encoder, 8) for task in ctx.data} == {tuple(b"yes")}


def test_an_embedding_reads_the_last_token_and_not_its_neighbours(tmp_path):
    ctx = context(tmp_path, WORDS)
    first, second = ctx.data[:2]
    one = embed([(first, (1, 2)), (first, (1, 3)), (second, (END,))], None, ctx)
    two = embed([(first, (1, 2)), (first, (4, 5, 6, 7)), (second, (END,))], None, ctx)
    helpers.assert_close(one[[0, 2]], two[[0, 2]])
    assert np.abs(one[0] - one[1]).max() > 0.01


def test_token_overlap_is_f1_with_the_reference(tmp_path):
    ctx, task = context(tmp_path, WORDS), Task(WORDS[0], "test")
    turns = [jaxpo.Turn((1,), ids) for ids in ((*b"dcba", END), tuple(b"aa"), (END,))]
    scored = score.token_overlap([jaxpo.Episode((0, 0), task, (turn,)) for turn in turns], ctx)
    assert [episode.reward for episode in scored] == [1, 1 / 3, 0]


def train(tmp_path, name, rows=WORDS, settings=FITTED, method=rrpo, **options):
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    return helpers.train(method, data, tmp_path / name, **({"steps": 3} | settings | options))


@pytest.fixture(scope="module", autouse=True)
def any_head_will_do():
    """A random model's anchors cannot be told apart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(score, "require_better_than_chance", lambda metrics: None)
        yield


def test_a_head_that_is_no_better_than_chance_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(score, "require_better_than_chance", require_better_than_chance)
    with pytest.raises(InputError, match=r"chance is 0.69. Raise --projection-prompts"):
        train(tmp_path, "run")
    assert not (tmp_path / "run").exists() and train(tmp_path, "run", steps=0, control="shuffled")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("rrpo"), "plain")


def test_a_resume_is_exact_and_does_not_fit_again(tmp_path, plain, monkeypatch):
    train(tmp_path, "run", steps=0)
    monkeypatch.delattr(score, "fit")
    for steps in (2, 3):
        resumed = train(tmp_path, "run", steps=steps)
    assert helpers.untimed(resumed) == helpers.untimed(plain)
    assert helpers.distance(helpers.weights_of(resumed), helpers.weights_of(plain)) == 0
    assert list(resumed.curve("projection/held_out_loss")) == [0] and min(resumed.curve("grad_norm").values()) > 0


def test_the_verifier_is_logged_and_never_reaches_the_weights(tmp_path, plain):
    watched = train(tmp_path, "run", reward=helpers.high_bytes)
    assert helpers.distance(helpers.weights_of(watched), helpers.weights_of(plain)) == 0
    assert watched.curve("reward/score") == plain.curve("reward") != watched.curve("reward")
    assert watched.curve("score_auc")


def test_anchors_are_made_once_and_only_for_rows_that_are_drawn(tmp_path, monkeypatch):
    made = []

    def counting(tasks, strata, ctx):
        made.append((ctx.step, {task.row["prompt"] for task in tasks}))
        return make_anchors(tasks, strata, ctx)

    monkeypatch.setattr(score, "make_anchors", counting)
    held_out = helpers.write_rows(tmp_path / "eval.jsonl", helpers.ROWS[:2])
    train(tmp_path, "run", steps=5, eval_data=held_out)
    assert [(step, len(prompts)) for step, prompts in made] == [(0, 2), (0, 2), (2, 2), (3, 1)]


@pytest.mark.parametrize(
    "options",
    [
        {"control": "shuffled"},
        {"tau": 0.5},
        {"wrong_reference": "corrupted"},
        {"control": "overlap", "settings": SMALL},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_an_option_changes_the_scores(tmp_path, plain, options):
    run = train(tmp_path, "run", steps=1, **options)
    assert run.curve("reward")[1] != plain.curve("reward")[1]
    assert run.curve("completion_length")[1] == plain.curve("completion_length")[1]


def test_the_untrained_head_is_never_fitted(tmp_path, monkeypatch):
    monkeypatch.delattr(score, "fit")
    run = train(tmp_path, "run", steps=1, control="untrained", projection_steps=1000)
    assert run.curve("grad_norm")[1] > 0 and not run.curve("projection/loss")


@pytest.mark.slow
def test_held_out_anchors_are_the_same_after_a_resume_and_leave_training_alone(tmp_path, plain):
    held_out = helpers.write_rows(tmp_path / "eval.jsonl", helpers.ROWS[:2])
    unbroken = train(tmp_path, "unbroken", eval_data=held_out)
    for steps in (1, 3):
        resumed = train(tmp_path, "resumed", steps=steps, eval_data=held_out)
    assert resumed.curve("eval/reward")[3] == unbroken.curve("eval/reward")[3]
    assert helpers.distance(helpers.weights_of(resumed), helpers.weights_of(plain)) == 0


@pytest.mark.slow
def test_rows_bring_uneven_anchors_and_one_without_any_is_counted(tmp_path):
    rows = [*OWN, {"prompt": "4+4=", "positives": ["ab"], "negatives": []}]
    run = train(tmp_path, "run", rows, SMALL, steps=2)
    assert sum(run.curve("no_anchors").values()) == 1 and sum(run.curve("unscored").values()) == 4
    assert all((sample["reward"] is None) == (sample["prompt"] == "4+4=") for sample in run.samples)


@pytest.mark.slow
def test_another_encoder_reads_with_its_own_tokenizer(tmp_path, plain, rows_file, spiece):
    encoder = helpers.train("sft", rows_file, tmp_path / "encoder", steps=0, tokenizer=spiece)
    run = train(tmp_path, "run", steps=1, encoder=encoder)
    assert run.curve("reward")[1] != plain.curve("reward")[1] and run.curve("unscored")[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lora_rank": 4}, {"method": "pipo", "base": "rrpo", "window": 2}], ids=str)
def test_it_combines_with_lora_and_pipo_and_still_resumes(tmp_path, options):
    unbroken = train(tmp_path, "unbroken", steps=4, **options)
    for steps in (2, 4):
        resumed = train(tmp_path, "resumed", steps=steps, **options)
    assert helpers.untimed(resumed) == helpers.untimed(unbroken) and resumed.samples == unbroken.samples
    assert min(resumed.curve("grad_norm").values()) > 0


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a", "answer": "b"}], {}, "line 1.*no column 'completion'.*--columns completion=answer"),
        ([{"prompt": "a", "completion": ""}], {}, "'completion' is empty"),
        ([{"messages": [{"role": "user", "content": "a"}]}], {}, "no column 'completion'"),
        ([row | {"completion": "same"} for row in WORDS], {}, "at least two must differ"),
        ([{"prompt": "a", "positives": ["b"]}], {}, "no column 'negatives'"),
        ([{"prompt": "a", "positives": "b", "negatives": ["c"]}], {}, "'positives' must be a list of texts"),
        ([{"prompt": "a", "positives": ["b"], "negatives": ["b"]}], {}, "both positive and negative"),
        ([row | {"negatives": []} for row in OWN], {}, "No training row has both"),
        (OWN, {"quota": 3}, "every row brings its own"),
        (OWN, {"control": "overlap"}, "no column 'completion'"),
        (WORDS, {"strata": "0.5", "quota": 1}, "two anchors on one side"),
        (WORDS, {"strata": "25,hint"}, "25 is neither hint nor a share"),
        (WORDS, {"max_length": 16}, "too long: the prompt, with its hint"),
        (WORDS, {"max_new_tokens": 1}, "--max-new-tokens must be at least 2"),
        (WORDS, {"group_size": 1}, "--group-size 1"),
        (WORDS, {"tau": 0}, "--tau"),
        (WORDS, {"control": "overlap", "tau": 0.2}, "--tau does not apply"),
        (WORDS, {"control": "untrained", "projection_lr": 0.1}, "--projection-lr does not apply"),
        (WORDS, {"reward": "exact_match"}, "no column 'answer'"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tmp_path, no_loading, rows, options, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "run", rows, SMALL, **options)
