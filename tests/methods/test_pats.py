"""PATS: its cards, modes, validator and refiners, and what the policy is shown."""

import json
import random
import re

import numpy as np
import pytest

import jaxpo
from jaxpo import Feedback, InputError, Turn, codec
from jaxpo.data import rows
from jaxpo.methods import dapo, grpo, pats, pats_sft
from jaxpo.methods.papers.pats import refiners
from jaxpo.methods.papers.pats.bank import BUDGETS, Bank, Edit, Hint, SuccessAverage, choose_mode, validate
from jaxpo.methods.papers.pats.evidence import Card, make_card
from jaxpo.methods.papers.pats.refiners import Request
from tests import helpers, worlds

SAMPLING = jaxpo.Sampling(8)
BANK = Bank((Hint(1, "a", "procedure", "Open the box.", 5), Hint(2, "a", "mistake", "Do not wait.", 2)), 2)
BANK = Bank((*BANK.hints, Hint(3, None, "principle", "Look first.", 3), Hint(4, "b", "procedure", "Run.", 2)), 4)


def played(actions, reward):
    """An action in capitals is invalid."""
    turns = [Turn((1,), (2,), a, feedback=Feedback("No." if a.isupper() else "", valid=a.islower())) for a in actions]
    return jaxpo.Episode((0, 0), jaxpo.Task({}, "test"), tuple(turns), True, reward, ending="done")


GROUP = [played("gtp", 1), played("ggXtp", 1), played("gXX", 0), played("gXYt", 0), played("ggg", 0.5)]


def test_a_card_by_hand():
    expected = Card(7, "a", 0.4, ("p", "t"), ("X",), ("No.",), 4, 3, ("g", "t", "p"), ("g", "X", "X"))
    assert make_card(7, "a", GROUP, 1) == make_card(7, "a", GROUP[::-1], 1) == expected
    assert make_card(7, "a", GROUP, 0.5).success == 0.6
    assert make_card(7, "a", GROUP[:2], 1).helpful_actions == make_card(7, "a", GROUP[2:], 1).a_success == ()


def test_the_average_is_corrected_for_its_start():
    values, average = np.random.default_rng(0).random(30), SuccessAverage()
    for count, value in enumerate(values, 1):
        average = average.after(value)
        assert average.value == pytest.approx(np.average(values[:count], weights=0.9 ** np.arange(count)[::-1]))


@pytest.mark.parametrize(
    ("hints", "tokens", "success", "mode"),
    [
        (30, 0, 0.9, "prune"),
        (0, 2000, 0, "prune"),
        (29, 1999, 0.85, "compress"),
        (0, 0, 0.3, "revise"),
        (0, 0, 0.29, "expand"),
    ],
)
def test_modes_by_priority(hints, tokens, success, mode):
    assert choose_mode(hints, tokens, success) == mode


def add(text="Shut it.", cards=(1, 2), kind="procedure"):
    return Edit("add", None, kind, text, cards)


@pytest.mark.parametrize(
    ("mode", "edit", "refusal"),
    [
        ("expand", add(), None),
        ("expand", add("Run."), None),  # another type's hint is never shown beside it
        ("expand", add("look  FIRST"), "a duplicate"),
        ("expand", add("x" * 201), "empty or too long"),
        ("expand", add("a\x00b"), "not plain text"),
        ("expand", add(cards=(1, 1, 9)), "too few supporting cards"),
        ("expand", add(kind="joke"), "no such kind"),
        ("expand", Edit("delete", 1), "over the mode's budget"),
        ("compress", add(), "over the mode's budget"),
        ("revise", Edit("delete", 4), "no such hint"),
        ("revise", Edit("update", 1, text="Open the box at once."), None),
        ("compress", Edit("update", 1, text="Open the box at once."), "not shorter"),
        ("revise", Edit("rename", 1), "not add, update or delete"),
    ],
)
def test_the_validator(mode, edit, refusal):
    bank, verdicts = validate(BANK, "a", mode, [edit], [1, 2, 3], len)
    assert verdicts[0][1] == refusal
    assert (edit.text in {hint.text for hint in bank.of("a")}) == (refusal is None)


def test_whatever_is_proposed_the_bank_keeps_its_limits_and_compress_shrinks_it():
    rng, bank, largest = random.Random(0), Bank(), 0
    for _ in range(1500):
        own, mode = rng.choice(["a", "b", None]), rng.choices(list(BUDGETS), [12, 4, 1, 1])[0]
        ids, texts = [hint.id for hint in bank.hints] or [0], [str(rng.random())[: rng.randrange(20)] for _ in range(4)]
        edits = [Edit(rng.choice(["add", "update", "delete"]), rng.choice(ids), "mistake", t, (1, 2)) for t in texts]
        before, (bank, verdicts) = bank, validate(bank, own, mode, edits, [1, 2], len)
        taken, largest = [edit.op for edit, refusal in verdicts if refusal is None], max(largest, len(bank.hints))
        assert all(taken.count(op) <= most for op, most in BUDGETS[mode].items())
        assert len({hint.id for hint in bank.hints}) == len(bank.hints) and len(bank.shown("a")) <= 3
        assert all(bank.of(other) == before.of(other) for other in {"a", "b", None} - {own})
        assert mode not in ("compress", "prune") or not before.of(own) or bank.tokens(len) < before.tokens(len)
    assert largest == 30


def test_the_rules_add_what_two_cards_support_and_shrink_by_support():
    cards = [make_card(1, "a", GROUP, 1), make_card(2, "a", GROUP[1:], 1)]

    def proposed(mode, own="a", cards=cards):
        return [edit.text or edit.id for edit in refiners.by_rules(Request(own, mode, BANK.of(own), cards))]

    assert proposed("expand") == ["Try: p", "Try: t"] and proposed("expand", cards=cards[:1]) == []
    assert proposed("revise") == ["Try: p"] and proposed("compress") == [2, 1]
    assert proposed("expand", None) == list(refiners.PRINCIPLES.values())


def refined(texts, mode, group, own="a"):
    """The hints after the rules and the validator have seen this group twice."""
    kinds = {"Try": "procedure", "Avoid": "mistake"}
    hints = [Hint(n, own, kinds.get(text.split(":")[0], "principle"), text, 2) for n, text in enumerate(texts, 1)]
    edits = refiners.by_rules(Request(own, mode, hints, [make_card(n, "a", group, 1) for n in (1, 2)]))
    bank, verdicts = validate(Bank(tuple(hints), len(hints)), own, mode, edits, [1, 2], len)
    assert not any(refusal for _, refusal in verdicts)
    return {hint.text: hint.kind for hint in bank.hints}


@pytest.mark.parametrize(("text", "own"), [("Try: g", "a"), ("Avoid: X", "a"), ("Give only valid actions.", None)])
def test_the_rules_keep_a_hint_that_every_episode_obeys(text, own):
    assert text in refined([text], "revise", [played("gt", 1), played("gp", 0)], own)


def test_the_rules_drop_a_hint_that_the_cards_refute():
    group = [played("gt", 1), played("gp", 0), played("gp", 0)]
    assert set(refined(["Try: p", "Try: t"], "revise", group)) == {"Try: t", "Avoid: p"}
    assert set(refined(["Avoid: g", "Try: t"], "revise", group)) == {"Try: t", "Avoid: p"}
    # This mode deletes nothing, and a false hint must not keep a type in it for ever.
    assert refined(["Try: p"], "expand", group[1:]) == {"Avoid: p": "mistake"}


@pytest.mark.parametrize(
    ("group", "hints"),
    [
        ([("gp", 0), ("gp", 0), ("gt", 0)], {"Avoid: p"}),  # not g, which only led there
        ([("llg", 0), ("llt", 0)], {"Avoid: l"}),
        ([("gt", 0.5), ("gt", 0.5), ("p", 0), ("l", 0)], {"Try: g", "Try: t"}),
    ],
    ids=["ended on", "went round in", "came closer"],
)
def test_the_rules_learn_from_groups_that_all_fail(group, hints):
    assert set(refined([], "expand", [played(*episode) for episode in group])) == hints


def test_the_rules_add_no_hint_that_would_only_displace_one_as_good():
    held, group = ["Avoid: a", "Avoid: b", "Avoid: c"], [played("p", 0)] * 2
    assert set(refined(held, "expand", group)) == set(held)
    assert set(refined(held[1:], "expand", group)) == {*held[1:], "Avoid: p"}


def test_a_card_that_was_stored_without_dead_ends_opens():
    card = make_card(7, "a", [played("gp", 0)] * 2, 1)
    structure, arrays = codec.encode(card)
    del structure["fields"]["dead_ends"]
    assert card.dead_ends == ("p",) and codec.decode(structure, arrays.get) == card._replace(dead_ends=())


def test_a_models_answer_is_read_line_by_line():
    answer = "ADD | Mistake | Do not run. | cards 3, 12\n\nupdate|#2|Wait.\nDELETE | 7\nDELETE | it\nHello!"
    edits = refiners.parse(answer)
    assert edits[:3] == [add("Do not run.", [3, 12], "mistake"), Edit("update", 2, text="Wait."), Edit("delete", 7)]
    assert [edit.op for edit in edits[3:]] == ["unreadable"] * 2


def test_a_preface_goes_before_the_last_user_message():
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    found = rows.prefaced({"messages": messages}, "Hint. ")["prompt"]
    assert [message["content"] for message in found] == ["system", "user", "assistant", "Hint. user"]


def chatty(request):
    """A new hint at every step."""
    cards = [card.id for card in request.cards]
    return [{"op": "add", "kind": "principle", "text": f"<b>{cards[-1]}", "cards": cards}] * (request.task_type is None)


def method(recipe=grpo, reward=helpers.high_bytes, **settings):
    return pats(recipe(reward=reward, group_size=4, sampling=SAMPLING), **{"refiner": chatty} | settings)


def test_hints_reach_the_policy_and_its_ratios_but_not_rewards_or_evaluation(rows_file):
    seen = set()

    def reward(prompt, completion_ids):
        seen.add(prompt)
        return helpers.high_bytes(completion_ids)

    state, history = helpers.drive(hinted := method(reward=reward), rows_file, 2)
    assert [{episode.preface for episode in episodes} for episodes, _ in history] == [{""}, {"Hints:\n- <b>2\n\n"}]
    episodes, metrics = history[1]
    assert all(bytes(e.turns[0].context).decode() == e.preface + e.task.row["prompt"] for e in episodes)
    assert metrics["sampler_gap"] < 1e-4 and metrics["pats/hints"] == 2
    ctx = helpers.setup(hinted, rows_file).at(2, evaluating=True)
    assert all(len(e.turns[0].context) <= 7 for e in hinted.evaluate(state, ctx.data[:2], ctx)[0])
    assert seen <= {row["prompt"] for row in helpers.ROWS}


def test_further_prompts_of_dynamic_sampling_are_hinted_and_counted(rows_file):
    state, history = helpers.drive(method(dapo, reward=lambda: 0), rows_file, 2)
    assert len(history[1][0]) == 80 and all(episode.preface for episode in history[1][0])
    assert state.slots["collect"]["made"] == 40


def test_hints_that_do_not_fit_are_left_out(rows_file):
    _, history = helpers.drive(method(), rows_file, 3, max_length=31)
    assert {episode.preface for episode in history[2][0]} == {"Hints:\n- <b>4\n\n"}


@pytest.mark.parametrize(
    ("settings", "sizes"), [({}, [1, 2, 3, 4]), ({"freeze_after": 2}, [1, 2, 2, 2])], ids=["failing", "frozen"]
)
def test_the_bank_grows_while_the_policy_fails(rows_file, settings, sizes):
    history = helpers.drive(method(reward=lambda: 0, **settings), rows_file, 4)[1]
    assert [metrics["pats/hints"] for _, metrics in history] == sizes


@pytest.mark.parametrize(("expand_only", "size"), [(False, 3), (True, 5)])
def test_success_withdraws_hints(rows_file, expand_only, size):
    hinted = method(reward=lambda: 1, expand_only=expand_only)
    ctx = helpers.setup(hinted, rows_file)
    state = hinted.init(ctx)
    state.slots["collect"]["bank"] = BANK
    assert hinted.step(state, ctx.at(1).tasks, ctx.at(1))[2]["pats/hints"] == size


def test_only_the_largest_type_prunes_a_full_bank(rows_file):
    hinted, hints = method(reward=lambda: 0), [Hint(n, "any" if n < 20 else None, "mistake", "x") for n in range(30)]
    ctx = helpers.setup(hinted, rows_file)
    state = hinted.init(ctx)
    state.slots["collect"]["bank"] = Bank(tuple(hints), 30)
    assert hinted.step(state, ctx.at(1).tasks, ctx.at(1))[0].slots["collect"]["bank"].hints == tuple(hints[1:])


@pytest.mark.parametrize(
    ("refiner", "message"), [(lambda request: 1 / 0, "ZeroDivisionError"), (lambda request: [3], "must return a list")]
)
def test_a_faulty_refiner_is_named(rows_file, refiner, message):
    with pytest.raises(InputError, match=message):
        helpers.drive(method(refiner=refiner), rows_file)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pats", {"task_type": "wieght"}, "Did you mean 'weight'"),
        ("pats", {"refiner": lambda: []}, "must take one argument"),
        ("pats", {"refiner": "./missing"}, "no such folder"),
        ("pats", {"base": "dpo"}, "must be an online method"),
        ("pats_sft", {}, "needs an --env"),
        ("pats_sft", {"hinted": 0}, "must be above 0"),
    ],
)
def test_bad_input_is_refused_before_loading(rows_file, tmp_path, no_loading, name, options, message):
    with pytest.raises(InputError, match=message):
        helpers.train(
            name, rows_file, tmp_path / "run", **options | ({"reward": "final_number"} if name == "pats" else {})
        )


def test_sft_shows_hints_that_hold_for_the_episode():
    _, [(episodes, _)] = helpers.drive(pats_sft(), "household", env="household", batch_size=16)
    assert 3 < sum(bool(episode.preface) for episode in episodes) < 13
    hints = [(line, {turn.text for turn in e.turns}) for e in episodes for line in e.preface.splitlines()]
    assert {line[7:] in own for line, own in hints if line.startswith("- Try: ")} == {True}
    assert {line[9:] in own for line, own in hints if line.startswith("- Avoid: ")} == {False}
    for episode in episodes:  # a warning about another thing than the task's would never apply
        assert set(re.findall(r"Avoid: (?:take|put) (\w+)", episode.preface)) <= {episode.task.row["task_type"]}


@pytest.mark.integration
def test_the_report_has_the_banks_history_as_text(rows_file, tmp_path):
    run = helpers.train("pats", rows_file, tmp_path / "run", steps=2, refiner=chatty, **helpers.GRPO)
    events = list(map(json.loads, (run.path / "events.jsonl").open()))
    assert [(event["step"], event["edit"], event["text"]) for event in events] == [
        (1, "add", "<b>2"),
        (2, "add", "<b>4"),
    ]
    assert "<td>&lt;b&gt;4</td>" in run.report.read_text() and run.samples[-1]["preface"]


@pytest.mark.slow
def test_a_model_that_was_taught_an_edit_refines_the_bank(rows_file, tmp_path, monkeypatch):
    monkeypatch.setattr(refiners, "question", lambda request: "Edit")
    lesson = [{"prompt": "Edit", "completion": "ADD|mistake|No.|1 2"}]
    data = helpers.write_rows(tmp_path / "lesson.jsonl", lesson)
    writer = helpers.train("sft", data, tmp_path / "writer", steps=60, lr=3e-3, chat=True)
    state, _ = helpers.drive(method(refiner=str(writer.path)), rows_file, env=worlds.fussy)
    assert state.slots["collect"]["bank"].hints == (Hint(1, None, "mistake", "No.", 2),)


def test_the_question_for_a_model_holds_the_hints_the_evidence_and_the_budget():
    text = refiners.question(Request("a", "revise", BANK.of("a"), [make_card(7, "a", GROUP, 1)]))
    for part in (
        "1. (procedure) Open the box.",
        "Card 7: 40% succeeded",
        "helpful actions: p; t",
        "at most 1 additions",
    ):
        assert part in text
