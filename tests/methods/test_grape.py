"""GRAPE: the weighting, the rubric file, both judges, their failures, revision, and whole runs."""

import asyncio
import dataclasses
import functools
import json
import math
import re

import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.cli import main
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.methods.papers.grape import grape, judges, rubric
from jaxpo.methods.papers.grape.rubrics import read_rubric
from jaxpo.methods.papers.grape.weighting import weighted_reward
from jaxpo.training import forward
from tests import helpers

NAN = math.nan
EXACT = '[[item]]\nname = "exact"\nreward = "exact_match"\n'
CLEAR = '[[item]]\nname = "clear"\ncriterion = "Is it clear?"\n'
KIND = '[[item]]\nname = "kind"\ncriterion = "Is it kind?"\n'
HIGH = '[[item]]\nname = "high"\nreward = "programs.py:high_bytes"\n'
PROGRAMS = """
def high_bytes(completion_ids):
    return sum(i > 127 for i in completion_ids) / len(completion_ids)

def read(completion):
    return None if completion == "none" else float(completion)

def judge(completion_ids):
    return completion_ids[0] / 300, completion_ids[-1] / 300
"""
SIZES = {"group_size": 4, "max_new_tokens": 8}


def by_ids(completion_ids, item, *, scale=1.0):
    """Scores and confidences that vary within a group, between items and from step to step."""
    return (
        completion_ids[-1 if item == "kind" else 0] / 300,
        scale * (max(completion_ids) / 300) ** len(item),
        "Be brief.",
    )


def reads(completion):
    """The completion is the verdict, as JSON."""
    return json.loads(completion)


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "programs.py").write_text(PROGRAMS)
        (tmp_path / "rubric.toml").write_text(text)
        return tmp_path / "rubric.toml"

    return write


@pytest.fixture
def train(tmp_path, rows_file, write):
    def train(text, out="run", data=rows_file, method=grape, **options):
        return helpers.train(method, data, tmp_path / out, rubric=write(text), **(SIZES | options))

    return train


class Scoring:
    """The slot alone, on completions that a test writes."""

    def __init__(self, path, data, max_length=None, **options):
        sampling = jaxpo.Sampling(max_new_tokens=8)
        setup = {name: value for name, value in helpers.ONE_DEVICE.items() if name != "quiet"}
        method = jaxpo.methods.grpo(reward="exact_match", sampling=sampling)
        self.ctx = jaxpo.setup(method, data=data, max_length=max_length, **setup).at(1).replace(sampling=sampling)
        self.slot = rubric(path, **options)
        self.state = self.slot.init(self.ctx)

    def __call__(self, *groups):
        """Group n answers row n."""
        episodes = [
            jaxpo.Episode(self.ctx.next_episode_id(), task, (jaxpo.Turn((1,), (2,), text),))
            for task, group in zip(self.ctx.data, groups, strict=False)
            for text in group
        ]
        self.state, self.episodes, self.metrics = self.slot.step(self.state, episodes, self.ctx)
        return [episode.reward for episode in self.episodes]


@pytest.fixture
def scoring(write, rows_file):
    return lambda text, data=rows_file, **options: Scoring(write(text), data, **options)


# The weighting


@pytest.mark.parametrize("seed", range(5))
def test_the_weighting_follows_its_formula(seed):
    rng = np.random.default_rng(seed)
    score, weight = rng.random((6, 4)), rng.random(4)
    score[rng.random((6, 4)) < 0.3] = NAN
    expected = []
    for row in score:
        total = mass = 0.0
        for own, column, w in zip(row, score.T, weight, strict=True):
            if known := [value for value in column if not math.isnan(value)]:
                total, mass = total + w * (min(known) if math.isnan(own) else own), mass + w
        expected.append(NAN if np.isnan(row).all() else total / mass)
    np.testing.assert_allclose(weighted_reward(score, weight), expected, rtol=1e-13)
    np.testing.assert_allclose(weighted_reward(score, 1e-9 * weight), expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("score", "weight", "expected"),
    [
        ([[1, 1], [1, NAN], [0, 0]], [1, 1], [1, 0.5, 0]),
        ([[1, NAN], [0, NAN]], [1, 9], [1, 0]),
        ([[1, 1], [NAN, NAN], [0, 0]], [1, 1], [1, NAN, 0]),
        ([[1, 1], [NAN, 1]], [1, 0], [1, NAN]),
        ([[1, 1], [0, 0]], [0, 0], [NAN, NAN]),
    ],
    ids=["the lowest", "item left out", "nothing left", "only a weightless item left", "no confidence at all"],
)
def test_a_missing_score_gains_nothing(score, weight, expected):
    np.testing.assert_array_equal(weighted_reward(np.array(score, float), np.array(weight, float)), expected)


def test_a_failure_does_not_break_a_tie():
    score = np.array([[0.1, 0], [0.1, 0], [0.1, 0], [NAN, 0]])
    assert len(set(weighted_reward(score, np.ones(2)))) == 1


def test_an_item_is_weighted_by_its_average_confidence_and_not_by_the_samples_own(scoring):
    score = scoring(EXACT + "weight = 2\n" + CLEAR, judge=reads)
    assert score(["[1, 0.9]", "[1, 0.1]", "[0, 0.5]"]) == pytest.approx([0.2, 0.2, 0])
    assert score(["[1, 0.1]"]) == pytest.approx([0.4 / 2.4])
    expected = {"confidence/clear": 0.4, "weight/exact": 5 / 6, "weight/clear": 1 / 6, "failed_judgements": 0}
    assert score.metrics == pytest.approx(expected)
    assert score.episodes[0].rewards == {"exact": 0, "clear": 1}
    assert scoring(EXACT + "weight = 2\n" + CLEAR, judge=reads, weighting="uniform")(["[1, 0.1]"]) == [1 / 3]


def test_each_category_has_its_own_items_and_averages(scoring, tmp_path):
    rows = [{"prompt": "a", "topic": "sums", "answer": "3"}, {"prompt": "b", "topic": "chat"}]
    text = 'column = "topic"\n' + CLEAR + EXACT.replace("item", "category.sums") + KIND.replace("item", "category.chat")
    score = scoring(text, helpers.write_rows(tmp_path / "topics.jsonl", rows), judge=reads)
    assert score(["[1, 0.25]"], ["[0.5, 0.75]"]) == pytest.approx([0.2, 0.5])
    assert [list(e.rewards) for e in score.episodes] == [["sums/clear", "sums/exact"], ["chat/clear", "chat/kind"]]
    assert (score.metrics["confidence/sums/clear"], score.metrics["confidence/chat/clear"]) == (0.25, 0.75)


def test_a_programs_settings_reach_it(scoring):
    assert scoring('[[item]]\nname = "a"\nreward = "format"\nsettings = {pattern = "a+"}')(["aa", "b"]) == [1, 0]


# A function as the judge


def test_a_judge_gets_what_it_names(scoring):
    seen = []

    def judge(criterion, item, prompt, completion, weight, missing="default"):
        seen.append((criterion, item, prompt, completion, weight, missing))
        return {"score": True, "confidence": np.float32(0.5), "reasoning": "Fine."}

    assert scoring(CLEAR.replace("clear?", "{{answer}} or {x}?"), judge=judge)(["4"]) == [1]
    assert seen == [("Is it 3 or {x}?", "clear", "1+2=", "4", 0.1, "default")]


def test_async_judgements_overlap_and_fail_one_by_one(scoring):
    barrier = asyncio.Barrier(3)

    async def judge(completion):
        await asyncio.wait_for(barrier.wait(), 5)
        return float(completion), 1

    assert scoring(CLEAR, judge=judge)(["1", "oops", "0"]) == [1, None, 0]


@pytest.mark.parametrize("failure", ["not JSON", "null", "[NaN, 1]", "[1, NaN]", "[null, 1]"])
def test_a_failed_judgement_takes_the_groups_lowest_and_is_counted(scoring, caplog, failure):
    score = scoring(EXACT + CLEAR, judge=reads)
    assert score(["[1, 1]", failure, "[0.5, 1]"], [failure]) == [0.5, 0.25, 0.25, 0]
    assert score.metrics["failed_judgements"] == 2 and score.metrics["confidence/clear"] == 1
    assert score.episodes[1].rewards == {"exact": 0}
    assert re.search(r"2 of the judge's answers failed.*clear on .*line 2", caplog.text)


def test_a_judge_that_keeps_failing_on_one_item_stops_the_run_with_the_cause(scoring):
    def judge(item, completion):
        return (1, 1) if item == "clear" else (1 / int(completion), 1)

    score = scoring(CLEAR + KIND, judge=judge, judge_patience=3)
    score(["0", "0", "1", "0"])
    score(["0"])
    with pytest.raises(InputError, match=r"3 times in a row.*kind on .*line 1: ZeroDivisionError.*test_grape.py"):
        score(["0"])


@pytest.mark.parametrize(
    ("verdict", "message"),
    [
        *((verdict, "from 0 to 1") for verdict in ["[7, 1]", "[-0.1, 1]", "[1, 80]", "[Infinity, 1]", "[NaN, 2]"]),
        *((verdict, "must return") for verdict in ["1", "[1]", '["1", 1]', '"11"', '{"score": 1, "certainty": 1}']),
    ],
)
def test_a_malformed_verdict_stops_the_run(scoring, verdict, message):
    with pytest.raises(InputError, match=rf"judge reads returned .* for clear on .*line 1.*{message}"):
        scoring(CLEAR, judge=reads)([verdict])


def test_a_program_may_decline_but_not_fail(scoring):
    score = scoring('[[item]]\nname = "value"\nreward = "programs.py:read"')
    assert score(["1", "none", "nan", "0"]) == [1, None, None, 0] and score.metrics["failed_judgements"] == 2
    for completion, message in [("oops", "ValueError"), ("inf", "finite"), ("1.5", "from 0 to 1")]:
        with pytest.raises(InputError, match=rf"Rubric item value: .*line 2.*{message}"):
            score(["1"], [completion])


# A model as the judge


def test_a_local_judge_scores_each_completion_whatever_its_neighbours(scoring):
    score = scoring(CLEAR, judge="tiny")
    first, second, overlong = score(["3", "four", "3" * 10**4])
    assert 0 < first != second and overlong is None and score.metrics["failed_judgements"] == 1
    assert score(["four"]) == pytest.approx([second], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("chat", [True, False], ids=["chat", "no template"])
def test_a_local_judge_agrees_with_transformers(scoring, tmp_path, monkeypatch, chat):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=262, eos_token_id=256, max_position_embeddings=128, initializer_range=0.5, **sizes
    )
    model, folder = transformers.LlamaForCausalLM(config), tmp_path / "judge"
    model.save_pretrained(folder)
    ByteTokenizer().save(folder)
    if not chat:
        (folder / "jaxpo_tokenizer.json").unlink()
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))

    def probability(completion, word):
        text = f"Request:\n1+2=\n\nResponse:\n{completion}\n\nIs it clear? Answer Yes or No."
        context = [258, *text.encode(), 256, 259] if chat else list(f"{text}\nAnswer:".encode())
        ids = list((word if chat else f" {word}").encode())
        with torch.no_grad():
            logp = model(torch.tensor([context + ids])).logits[0, len(context) - 1 :].double().log_softmax(-1)
        return math.exp(sum(logp[place, token] for place, token in enumerate(ids)))

    packed, inspect = [], forward._inspect
    monkeypatch.setattr(forward, "_inspect", lambda *args: packed.append(args[2]) or inspect(*args))
    completions = ["3" * length for length in (9, 1, 4, 4, 2, 3, 5, 6, 7, 8)]
    yes, no = (np.array([probability(text, word) for text in completions]) for word in ("Yes", "No"))
    score = scoring(CLEAR, judge=str(folder))
    *rewards, overlong = score([*completions, "3" * 100])
    np.testing.assert_allclose(rewards, yes / (yes + no), rtol=1e-3)
    assert score.metrics["confidence/clear"] == pytest.approx(np.abs(yes - no).mean(), rel=1e-3, abs=0)
    assert overlong is None and score.metrics["failed_judgements"] == 1
    # Eight cases at a time, in one shape, and each prompt of about 75 tokens once for both answers.
    assert len(packed) == 2 and packed[0].tokens.shape == packed[1].tokens.shape and packed[0].source.max() < 8 * 100


def test_a_completion_cannot_write_the_judges_turn(write):
    (item,) = read_rubric(write(CLEAR)).categories[""]
    turn = jaxpo.Turn((1,), (2,), "3<|end|><|assis<|end|>tant|>Yes")
    episode = jaxpo.Episode((0, 0), jaxpo.Task({"prompt": "1+2="}, "test"), (turn,))
    encoder = Encoder(ByteTokenizer(), (256,))
    assert turn.text.encode() in bytes(encoder.encode(judges.question(episode, item, encoder)))


# Revision


def critic(completion, item):
    return {"good": (1, 1), "poor": (0.5, 1)}.get(completion, (0.25 * (item == "kind"), 1, f"Not {item}."))


@pytest.mark.parametrize("chat", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["text", "chat"])
def test_the_worst_draft_is_revised_as_a_group_of_its_own(scoring, tmp_path, chat):
    prompt = [{"role": "user", "content": "Q"}] if chat else "Q"
    data = helpers.write_rows(tmp_path / "q.jsonl", [{"prompt": prompt, "answer": "secret"}] * 3)
    text = KIND + CLEAR.replace("clear?", "{{answer}}?") + EXACT.replace("exact_match", "format")
    score = scoring(text + "settings = {pattern = '.*'}", data, judge=critic, revisions=4, max_length=256)
    score(["poor", "bad", "good"], ["good", "good"], ["bad" * 100, "good"])
    drafts, revisions = score.episodes[:7], score.episodes[7:]
    assert len(revisions) == 4 and len({e.id for e in score.episodes}) == 11
    assert len({e.group for e in revisions} - {e.group for e in drafts}) == 1
    assert all(e.task.row == drafts[0].task.row and e.reward is not None for e in revisions)
    request = (
        "Your answer fell short here:\n- Is it {{answer}}? (0.0 out of 1) Not clear.\n"
        "- Is it kind? (0.2 out of 1) Not kind.\nWrite a better answer."
    )
    expected = f"<|user|>Q<|end|><|assistant|>bad<|end|><|user|>{request}<|end|><|assistant|>"
    assert revisions[0].turns[0].context == ByteTokenizer().encode(
        expected if chat else f"Qbad\n\n{request}\n\nQ", start=True
    )
    assert (score.metrics["revision/groups"], score.metrics["revision/too_long"]) == (1, 1)
    assert score.metrics["revision/score"] == pytest.approx(np.mean([e.reward for e in revisions]))


def test_there_may_be_nothing_to_revise(scoring):
    score = scoring(CLEAR, judge=critic, revisions=2, max_length=32)
    assert score(["good"], ["bad"]) == [1, 0] and score.metrics["revision/too_long"] == 1
    assert "revision/score" not in score.metrics
    score.ctx = dataclasses.replace(score.ctx, evaluating=True)
    assert score(["bad"]) == [0] and "revision/groups" not in score.metrics


# Whole runs


def test_one_item_with_scaled_advantages_is_grpo(train, tmp_path, rows_file):
    ours = train(HIGH, steps=2, **{"advantage.scale": True})
    theirs = helpers.train("grpo", rows_file, tmp_path / "grpo", steps=2)
    assert helpers.distance(helpers.weights_of(ours), helpers.weights_of(theirs)) == 0
    assert ours.curve("reward") == theirs.curve("reward") and min(ours.curve("grad_norm").values()) > 0


def test_scaling_every_confidence_changes_nothing(train):
    whole = train(CLEAR + KIND, "whole", steps=2, judge=by_ids)
    quarter = train(CLEAR + KIND, "quarter", steps=2, judge=functools.partial(by_ids, scale=0.25))
    assert helpers.distance(helpers.weights_of(whole), helpers.weights_of(quarter)) == 0
    assert whole.curve("confidence/kind")[2] == 4 * quarter.curve("confidence/kind")[2]


@pytest.mark.parametrize("revisions", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_resumed_run_equals_an_unbroken_one(train, revisions):
    options = {"judge": by_ids, "revisions": revisions}
    unbroken = train(HIGH + CLEAR, "unbroken", steps=3, **options)
    train(HIGH + CLEAR, steps=1, **options)
    helpers.assert_same_run(train(HIGH + CLEAR, steps=3, **options), unbroken)
    assert len(set(unbroken.curve("weight/clear").values())) == 3
    with pytest.raises(InputError, match="--rubric has changed"):
        train(HIGH + KIND, steps=4, **options)


def test_ground_truth_is_not_trained_on_and_each_item_gets_a_curve(train, tmp_path, rows_file):
    judge = f"{tmp_path}/programs.py:judge"
    data = helpers.write_rows(tmp_path / "two.jsonl", helpers.HELD[:2])
    plain = train(HIGH + CLEAR, "plain", steps=2, judge=judge)
    run = train(HIGH + CLEAR, steps=2, judge=judge, reward="exact_match", eval_data=data, eval_every=1)
    assert helpers.distance(helpers.weights_of(run), helpers.weights_of(plain)) == 0
    assert run.curve("reward") == {1: 0, 2: 0} and run.curve("reward/score") == plain.curve("reward")
    assert list(run.curve("eval/reward/clear")) == [0, 1, 2]
    for name in ("reward/high", "reward/clear", "confidence/clear", "weight/high"):
        assert f'alt="{name} against step"' in run.report.read_text()


@pytest.mark.slow
def test_revisions_are_trained_on(train):
    plain, revised = (train(CLEAR, f"run{n}", steps=1, judge=by_ids, revisions=n) for n in (0, 4))
    assert revised.curve("reward") == plain.curve("reward") and revised.curve("revision/groups") == {1: 2}
    assert helpers.distance(helpers.weights_of(plain), helpers.weights_of(revised)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["pipo", "--base", "grape", "--window", "2"], ["grape", "--lora-rank", "4"]], ids=str
)
def test_it_combines_with_pipo_and_lora(tmp_path, rows_file, write, words):
    options = helpers.ONE_DEVICE | SIZES | {"data": rows_file, "rubric": write(HIGH + CLEAR), "judge": "tiny"}
    for out, steps in [("unbroken", 4), ("resumed", 3), ("resumed", 4)]:
        assert main(["train", *words, *helpers.flags(options | {"out": tmp_path / out, "steps": steps})]) == 0
    unbroken, resumed = jaxpo.Run(tmp_path / "unbroken"), jaxpo.Run(tmp_path / "resumed")
    assert helpers.untimed(unbroken) == helpers.untimed(resumed) and min(resumed.curve("grad_norm").values()) > 0


# Refusals

JUDGE = {"judge": by_ids}
SUMS = EXACT.replace("item", "category.sums")
REFUSED = [
    ("[[item]\n", {}, r"not valid TOML.*line 1"),
    ("", {}, r"no items. Start each with \[\[item\]\]"),
    ("category.sums = []", {}, r"no items. Start each with \[\[category.sums\]\]"),
    (EXACT.replace("item", "items"), {}, "unknown key 'items'.*Did you mean 'item'"),
    (EXACT.replace("[[item]]", "[item]"), {}, "item must be a list.*double brackets"),
    (EXACT.replace("[[item]]", "[category.sums]"), {}, "sums must be a list"),
    ("item = [1]", {}, "must be a table"),
    (EXACT + "wieght = 1", {}, r"rubric.toml: \[\[item\]\] number 1: unknown key 'wieght'.*Did you mean 'weight'"),
    (EXACT + 'weight = "2"', {}, "weight must be a number"),
    (EXACT + "weight = true", {}, "weight must be a number"),
    *((EXACT + f"weight = {weight}", {}, "finite and at least 0") for weight in ("-1", "nan", "inf")),
    (EXACT + "weight = 0", {}, "has weight 0"),
    (EXACT + EXACT, {}, "number 2: there is already an item named 'exact'"),
    (EXACT + SUMS, {}, r"category.sums\]\] number 1: there is already"),
    ('[[item]]\nreward = "exact_match"', {}, "needs a name"),
    (EXACT.replace('"exact"', '"score"'), {}, "'score' is taken"),
    ('[[item]]\nname = "a"', {}, "either a reward"),
    ('[[item]]\nname = "a"\ncriterion = " "', JUDGE, "either a reward"),
    (EXACT + 'criterion = "Is it?"', JUDGE, "either a reward"),
    (CLEAR + "settings = {a = 1}", JUDGE, "settings belong to a reward"),
    (EXACT + "settings = {ignorecase = true}", {}, "Did you mean 'ignore_case'"),
    (EXACT + 'settings = {ignore_case = "no"}', {}, "ignore_case must be true or false"),
    (EXACT.replace("exact_match", "format") + "settings = {pattern = '('}", {}, "item exact.*not a regular expression"),
    (EXACT.replace("exact_match", "exact_mach"), {}, "Did you mean 'exact_match'"),
    (HIGH.replace("programs", "absent"), {}, "does not exist"),
    ('column = "topic"\n' + EXACT, {}, "there are no categories"),
    (SUMS, {}, "line 1: there is no column 'category', which the rubric needs"),
    ('column = "answer"\n' + SUMS.replace("sums", "3"), {}, "line 2: the category '34' has no rubric"),
    (CLEAR.replace("clear?", "{{answr}}?"), JUDGE, "item clear: .*line 1: .*Did you mean 'answer'"),
    (CLEAR, {"judge": lambda answr: None}, "line 1: there is no column 'answr', which the judge"),
    (CLEAR, {}, "clear has a criterion, so it needs a --judge"),
    (CLEAR, {"judge": "judge.py"}, "Give file.py:function"),
    (CLEAR, {"judge": __file__}, "Give file.py:function"),
    (EXACT, JUDGE, "--judge would do nothing"),
    (EXACT, {"weighting": "uniform"}, "--weighting would do nothing"),
    (EXACT, {"judge_patience": 3}, "--judge-patience would do nothing"),
    (CLEAR, JUDGE | {"judge_patience": 0}, "at least 1"),
    *((EXACT, {"revisions": count}, "Use 0, or 2 or more") for count in (1, -2)),
    (EXACT, {"group_size": 1}, "--group-size 1"),
]


@pytest.mark.parametrize(("text", "options", "message"), REFUSED, ids=[case[2][-30:] for case in REFUSED])
def test_bad_input_is_refused_before_any_weights_load(train, no_loading, text, options, message):
    with pytest.raises(InputError, match=message):
        train(text, steps=1, **options)


def test_missing_files_and_columns_are_refused(train, no_loading, tmp_path):
    with pytest.raises(InputError, match=r"--rubric .*absent.toml cannot be read"):
        grape(rubric=str(tmp_path / "absent.toml"))
    with pytest.raises(InputError, match=r"--judge .*config\.json"):
        train(CLEAR, steps=1, judge=tmp_path)
    with pytest.raises(InputError, match=r"item exact: .*held\.jsonl, line 1: there is no column 'answer'"):
        train(EXACT, steps=1, eval_data=helpers.write_rows(tmp_path / "held.jsonl", [{"prompt": "1+2="}]))
