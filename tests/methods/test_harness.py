"""Packets, reruns and the engineer's training."""

import dataclasses
import json
import re

import numpy as np
import pytest

import jaxpo
from experiments.harness.worlds import WORDS, dialect
from jaxpo import InputError, methods
from jaxpo.data import tokenize
from jaxpo.methods.papers.harness import Engineering, evaluation, hooks, packets, recipe, search
from jaxpo.methods.papers.harness.language import parse
from jaxpo.methods.papers.harness.reruns import Agent
from jaxpo.rollout.generate import Sampling
from jaxpo.runs.logs import read_lines
from tests import helpers, worlds
from tests.scripted import script

SMALL = {"action_tokens": 10, "packet_tokens": 64, "max_new_tokens": 64}


def rows_of(*things):
    """The thing is always in the first place that the agent looks."""
    prompts = (f"Put {thing} in {goal}. Places: bed {goal}." for thing in things for goal in ("box", "tub", "rack"))
    return [{"prompt": prompt, "answer": "bed", "task_type": prompt.split()[1]} for prompt in prompts]


def usual_verbs(text, episode):
    """Right in the usual household. It repeats an action that was refused."""
    thing, goal = re.search(r"Put (\w+) in (\w+)", text).groups()
    done = sum(feedback.valid and feedback.takes_turn for feedback in episode.feedback)
    return ["go bed", f"take {thing}", f"go {goal}", f"put {thing}"][min(done, 3)]


def with_engineer(write):
    return lambda text, episode: write(text, episode) if episode.task.prompt_ids else usual_verbs(text, episode)


def reads_the_complaint(text, episode):
    complaint = re.search(r"x (\w+) \w+ > (\w+)\?", text)
    return 'action: rewrite "{}" to "{}"'.format(*complaint.groups()) if complaint else ""


@pytest.fixture
def house(tmp_path):
    return helpers.write_rows(tmp_path / "house.jsonl", rows_of("egg", "pen", "toy"))


def agent_in(env, data, sampling):
    ctx = helpers.setup(methods.harness(reward="env"), data, env=env)
    player = ctx.player(None, tokenize.prompt_rows(sampling.max_new_tokens), sampling, hooks.harnessed)
    return ctx, Agent(player, methods.rewards("env"))


@pytest.mark.integration
def test_a_rerun_is_paired_and_a_replay_finds_what_it_would_not_change(rows_file):
    ctx, agent = agent_in(worlds.echo, rows_file, Sampling(8))
    texts = ["", 'action if turn = 2: force "q"', 'feedback if observation has "abababab": hint "!"', 'start: hint "a"']
    cases, patches = agent.cases(ctx.data), list(map(parse, texts))
    alone = [[e.reward for e in agent.play([(patch, task) for task in ctx.data])] for patch in patches]
    assert alone[0] == [case.trace.reward for case in cases] and len(set(map(tuple, alone))) == len(patches)
    later = dataclasses.replace(agent, ctx=agent.ctx.replace(step=7))
    assert later.gains([(p, cases) for p in patches]) == pytest.approx(np.mean(alone, 1) - np.mean(alone[0]))
    assert {rerun is None for rerun in agent.rerun([(patches[2], case) for case in cases])} == {True, False}
    sampled = agent.ctx.journal.sampled_tokens
    assert agent.cases(ctx.data) == cases and agent.gains([((), cases)]) == [0]
    assert agent.ctx.journal.sampled_tokens == sampled


def test_the_agent_reads_a_rewritten_action_as_its_own_and_a_block_costs_no_turn(monkeypatch, house):
    asked = script(monkeypatch, usual_verbs)
    ctx, agent = agent_in(dialect, house, Sampling(10))
    patch = parse('action: rewrite "take" to "lift"\naction if turn = 4: block "Wait."')
    (episode,) = agent.play([(patch, ctx.data[0])])
    assert asked[-1].endswith("See egg.lift eggGot.go boxSee none." + "put eggWait." * 5)
    assert (episode.ending, len(episode.turns)) == ("turns", 6 + 3)


def test_a_patch_that_breaks_the_environment_gains_nothing(monkeypatch, rows_file):
    def brittle():
        def step(state, action):
            return state, jaxpo.Feedback(reward=(action == "win") * 2 - 1 / (action != "boom"), done=True, instead="x")

        return jaxpo.Environment(lambda row: (None, row["prompt"]), step)

    script(monkeypatch, lambda text, episode: "a")
    ctx, agent = agent_in(brittle, rows_file, Sampling(8))
    cases = agent.cases(ctx.data)
    assert agent.gains([(parse('action: force "boom"'), cases)] * 2 + [(parse('action: force "b"'), cases)]) == [0] * 3
    metrics = evaluation.compare(ctx.data, {"any": parse('action if prompt has "9": force "boom"')}, {}, agent)[1]
    assert (metrics["reward"], metrics["gain"], metrics["env_errors"]) == (-1, 0, 1)
    assert agent.gains([(parse('action: force "win"'), cases)]) == [2]


def test_a_packet_puts_the_common_errors_first_and_keeps_whole_lines(monkeypatch, house):
    script(monkeypatch, usual_verbs)
    ctx, agent = agent_in(dialect, house, Sampling(10))
    bundles = packets.bundles(ctx, 2)
    assert [[task.id for task in bundles[one.place]] for one in ctx.data[:4]] == [[0, 1], [0, 1], [1, 2], [3, 4]]
    (packet,) = packets.gathered([ctx.data[:2]], agent)
    start = "egg: 2 of 2 failed\n10x take egg > lift?\nPut egg in box. Places: bed box."
    assert packets.request(packet, 0, 80, ctx).row["prompt"] == start
    assert packets.request(packet, 0, 110, ctx).row["prompt"] == start + "\ngo bed > See egg.\ntake egg > lift?"


def test_search_finds_each_types_own_rewrite_and_leaves_a_sound_type_alone(monkeypatch, house):
    script(monkeypatch, usual_verbs)
    ctx, agent = agent_in(dialect, house, Sampling(10))
    found, rng = packets.one_of_each_type(packets.bundles(ctx, 3).values(), agent), np.random.default_rng(0)
    best = search.best_patches(found, [search.candidates(packet, {}, 32, rng) for packet in found], agent)
    assert best == [*(('action: rewrite "{}" to "{}"'.format(*WORDS[t]), 1.0) for t in ("egg", "pen")), ("", 0.0)]


def test_search_finds_a_rule_that_carries_a_value_into_the_action(monkeypatch):
    script(monkeypatch, lambda text, episode: text[:11])  # it repeats the broken program
    ctx, agent = agent_in("repair", "repair:bugs=1", Sampling(12))
    (packet,), rng = packets.gathered([ctx.data[:8]], agent), np.random.default_rng(0)
    rule = 'action if observation has "fails {x}{y}": rewrite "{x}{_}" to "{x}{y}"'
    assert search.best_patches([packet], [search.candidates(packet, {}, 16, rng)], agent) == [(rule, 0.25)]


def cold_start(monkeypatch, tmp_path, rows, **settings):
    """The patches that a step keeps, with their gains, and what it has left to teach."""
    script(monkeypatch, usual_verbs)
    monkeypatch.setattr(
        recipe, "minimize", lambda term: jaxpo.Slot(lambda ctx: None, lambda s, _, ctx: (s, ctx.learner, {}))
    )
    method = methods.harness(reward="env", settings=Engineering(packet_tokens=64, candidates=32, **settings))
    state, [(episodes, _)] = helpers.drive(
        method, helpers.write_rows(tmp_path / "r.jsonl", rows), env=dialect, batch_size=1
    )
    return {episode.completion: episode.reward for episode in episodes}, state.slots["harness"]


def test_the_cold_start_teaches_every_harmless_patch_alike_and_climbs_nothing(monkeypatch, tmp_path):
    rows = [row | {"task_type": "a"} for row in rows_of("egg", "toy")]  # the toys are solved, and can be harmed
    kept, workshop = cold_start(monkeypatch, tmp_path, rows)
    assert min(kept.values()) == 0 and sum(gain == 0 for gain in kept.values()) > len(kept) / 2
    assert [text for _, _, text in workshop.lessons] == list(kept) and workshop.best == {}


def test_hill_climbing_teaches_only_the_best_patch(monkeypatch, tmp_path):
    kept, workshop = cold_start(monkeypatch, tmp_path, rows_of("egg"), hill_climb=True)
    assert kept == {'action: rewrite "take" to "lift"': 1} and workshop.best == {"egg": next(iter(kept))}


def test_a_harmful_patch_is_dropped_and_a_sound_packet_teaches_the_empty_one(monkeypatch, house):
    script(monkeypatch, usual_verbs)
    ctx, agent = agent_in(dialect, house, Sampling(10))
    mixed, sound = packets.gathered([[ctx.data[0], ctx.data[6]], ctx.data[6:]], agent)
    helpful, idle, harmful = (
        'action if prompt has "egg": rewrite "take" to "lift"',
        'start: hint "Go."',
        'action: block "No."',
    )
    found = search.harmless_patches([mixed, sound, mixed], [[idle, harmful, helpful], [], [harmful]], agent)
    assert found == [[(idle, 0), (helpful, 0.5)], [("", 0)], []]


@pytest.mark.integration
def test_a_step_that_keeps_no_patch_trains_on_nothing(monkeypatch, tmp_path):
    script(monkeypatch, with_engineer(lambda text, episode: ""))
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows_of("egg"))
    options = SMALL | {"max_new_tokens": 4}  # which no rule fits
    run = helpers.train("harness", data, tmp_path / "run", env=dialect, steps=1, **options)
    assert run.curve("patches_kept") == {1: 0} and not any("loss" in line for line in run.metrics)


def test_the_engineers_reward_is_the_gain_and_0_for_an_invalid_or_empty_patch(monkeypatch, tmp_path):
    texts = ['action: rewrite "take" to "lift"', "action rewrite", "", 'action: block "No."']
    script(monkeypatch, with_engineer(lambda text, episode: texts[episode.id[1] % 4]))
    data = helpers.write_rows(tmp_path / "rows.jsonl", [r | {"task_type": "a"} for r in rows_of("egg", "egg", "toy")])
    method = methods.harness(reward="env", settings=Engineering(cold_start=0, packet_tokens=64), group_size=4)
    _, [(episodes, metrics)] = helpers.drive(method, data, env=dialect, batch_size=1)
    assert [episode.reward for episode in episodes] == pytest.approx([(6 - 3) / 9, 0, 0, -3 / 9])
    assert (metrics["invalid_patches"], metrics["empty_patches"], metrics["gain"]) == (0.25, 0.25, 0)
    assert metrics["grad_norm"] > 0


def test_evaluation_its_controls_and_the_patch_file_agree(monkeypatch, tmp_path, house, caplog):
    script(monkeypatch, with_engineer(reads_the_complaint))
    held_out = helpers.write_rows(tmp_path / "held.jsonl", rows_of("egg", "pen", "pen", "toy", "hat"))
    held_out.write_text(held_out.read_text().replace("Places: bed", "Places: bed desk"))
    run = helpers.train(
        "harness", house, tmp_path / "run", env=dialect, eval_data=held_out, steps=0, controls=True, **SMALL
    )
    found = {name.removeprefix("eval/"): value for name, value in run.metrics[0].items()}
    # No training row is a hat, so nothing mends those.
    expected = {"default_reward": 0.2, "reward": 0.8, "gain": 0.6, "over_no_action": 0.6, "over_no_feedback": 0}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["gain_shuffled"] == pytest.approx(-0.2)
    assert found["gain_stderr"] == pytest.approx(np.std([1] * 9 + [0] * 6, ddof=1) / 15**0.5)
    assert "lift" in run.report.read_text() and not (run.path / "agent").exists()
    assert [jaxpo.evaluate(run, **given)["reward"] for given in ({}, {"patch": "none"})] == pytest.approx([0.8, 0.2])

    edited = tmp_path / "mine.txt"
    added = '[hat]\naction: rewrite "go" to "walk"\n[hats]\n'
    edited.write_text((run.path / "outputs/patch.txt").read_text() + added)
    assert jaxpo.evaluate(model="tiny", data=held_out, env=dialect, patch=edited)["reward"] == 1
    assert "no row has that task_type. Did you mean 'hat'?" in caplog.text
    with pytest.raises(InputError, match="Give an --env"):
        jaxpo.evaluate(model="tiny", data=held_out, reward="exact_match", patch=edited)


def test_eval_measures_the_agent_of_any_method_that_has_one(monkeypatch, tmp_path, house):
    script(monkeypatch, with_engineer(reads_the_complaint))
    held_out = helpers.write_rows(tmp_path / "held.jsonl", rows_of("egg", "pen", "pen", "toy", "hat"))
    held_out.write_text(held_out.read_text().replace("Places: bed", "Places: bed desk"))
    settings = Engineering(**{name: value for name, value in SMALL.items() if name != "max_new_tokens"})
    method = methods.harness(reward="env", settings=settings, sampling=Sampling(SMALL["max_new_tokens"]))
    run = helpers.train(method, house, tmp_path / "run", env=dialect, eval_data=held_out, steps=0)
    assert jaxpo.evaluate(run)["reward"] == pytest.approx(0.8) == run.curve("eval/reward")[0]

    # Release 0.1 did not record the agent's settings, unless they were flags.
    record = json.loads((run.path / "config.json").read_text())
    del record["agent"]
    (run.path / "config.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="Give --max-new-tokens"):
        jaxpo.evaluate(run)
    assert jaxpo.evaluate(run, max_new_tokens=settings.action_tokens)["reward"] == pytest.approx(0.8)


def test_the_engineer_and_the_agent_take_turns():
    settings = Engineering(cold_start=2, round_steps=2, agent_steps=1)
    assert [step for step in range(1, 10) if settings.trains_agent(step)] == [5, 8]
    assert not any(map(Engineering().trains_agent, range(1, 99)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": None, "reward": "exact_match"}, "Give an --env"),
        ({"agent_lr": 1e-3}, "--agent-lr needs --agent-steps"),
        ({"cold_start": 0, "candidates": 4}, "--candidates needs --cold-start"),
        ({"cold_start": 0, "hill_climb": True}, "--hill-climb needs --cold-start"),
        ({"packet_size": 0}, "--packet-size must be at least 1"),
        ({"packet_tokens": 4000}, "The engineer needs .* above the limit of 4096"),
        ({"action_tokens": 4090}, "too long: the prompt with --action-tokens 4090"),
        ({"agent": "./missing"}, "missing"),
    ],
)
def test_bad_options_are_refused_before_any_weights_load(tmp_path, house, no_loading, options, message):
    with pytest.raises(InputError, match=message):
        helpers.train("harness", house, tmp_path / "run", **{"env": "household"} | options)


def coin():
    """A random model wins half of its episodes."""

    def step(state, action):
        return state, jaxpo.Feedback("Odd.", won := sum(action.encode()) % 2, bool(won), bool(won))

    return jaxpo.Environment(lambda row: (None, row["prompt"]), step, turns=2)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_every_phase_resumes_bit_for_bit_and_the_agent_is_saved(tmp_path, rows_file, lora):
    options = {"env": coin, "cold_start": 2, "cold_start_updates": 1, "round_steps": 1, "agent_steps": 2}
    options |= SMALL | {"group_size": 2, "agent_temperature": 1.0, "entropy": 0.01, "lora_rank": lora}
    unbroken = helpers.train("harness", rows_file, tmp_path / "unbroken", steps=6, **options)
    for steps in (1, 2, 4, 6):
        resumed = helpers.train("harness", rows_file, tmp_path / "resumed", steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    phases = [list(unbroken.curve(name)) for name in ("search_gain", "gain", "agent/grad_norm")]
    assert phases == [[1, 2], [3, 6], [4, 5]] and min(unbroken.curve("agent/grad_norm").values()) > 0
    first, second = ((run.path / "agent/model.safetensors").read_bytes() for run in (unbroken, resumed))
    assert first == second
    untrained, trained = (jaxpo.evaluate(model=m, data=rows_file)["loss"] for m in ("tiny", unbroken.path / "agent"))
    assert untrained != trained and jaxpo.evaluate(unbroken, data=rows_file)["rows"] == len(helpers.ROWS)


@pytest.mark.slow
def test_smollm2_learns_to_write_a_patch_that_helps_itself(smol, tmp_path):
    def password():
        def step(state, action):
            is_right = "sesame" in action
            return state, jaxpo.Feedback("sesame", float(is_right), is_right, is_right)

        return jaxpo.Environment(lambda row: (None, row["prompt"]), step, turns=1)

    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say hello to guest {n}."} for n in range(4)])
    held = helpers.write_rows(tmp_path / "held.jsonl", [{"prompt": f"Say hello to guest {n}."} for n in range(4, 8)])
    options = {"model": smol, "chat": True, "env": password, "eval_data": held, "dtype": None, "batch_size": 1}
    options |= {"action_tokens": 2, "packet_size": 4, "packet_tokens": 24, "max_new_tokens": 16, "group_size": 4}
    options |= {"cold_start": 2, "cold_start_updates": 3, "cold_start_lr": 2e-4, "lr": 1e-6, "hill_climb": True}
    run = helpers.train("harness", data, tmp_path / "run", steps=3, **options)
    assert run.curve("eval/gain") == {0: 0, 3: 1} and run.curve("gain")[3] > 0
    assert "sesame" in json.dumps(list(read_lines(run.path / "events.jsonl"))[-1])
