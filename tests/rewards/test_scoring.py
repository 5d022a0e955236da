import asyncio

import numpy as np
import pytest

from jaxpo import Episode, InputError, Task, Turn
from jaxpo.rewards import scoring
from jaxpo.rewards.scoring import check_rewards, resolve_rewards, score

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]


def episodes(prompt="1+1?"):
    tasks = [Task({"prompt": prompt, "answer": "2", "level": n}, f"rows.jsonl, line {n + 1}") for n in range(3)]
    return [
        Episode((1, n), task, (Turn((1,), (n, 2), text),))
        for n, (task, text) in enumerate(zip(tasks, "232", strict=True))
    ]


def scored(spec, prompt="1+1?"):
    return score(resolve_rewards(spec), episodes(prompt), step=4, steps=9)


def totals(spec, prompt="1+1?"):
    return [episode.reward for episode in scored(spec, prompt)]


def test_a_reward_gets_what_it_names():
    seen = []
    totals(lambda prompt, completion, completion_ids, episode, level, absent=5: seen.append(locals()), CHAT)
    got = seen[1]
    assert (got["prompt"], got["completion"], got["completion_ids"]) == ("1+1?", "3", [1, 2])
    assert (got["episode"].id, got["level"], got["absent"]) == ((1, 1), 1, 5)


def test_rewards_and_their_named_parts_add_up_with_weights():
    results = scored(["2*final_number", (0.5, lambda level: {"a": level, "b": np.float32(1), "c": None})])
    assert [episode.reward for episode in results] == [2.5, 1, 3.5]
    assert results[2].rewards == {"final_number": 1, "a": 2, "b": 1}
    assert totals("final_number, -0.5*exact_match") == [0.5, 0, 0.5]


def test_none_and_nan_mean_unscored_and_never_zero():
    assert totals(lambda level: [1, None, float("nan")][level]) == [1, None, None]
    assert totals([lambda level: [1, None, None][level], lambda level: [1, 0, None][level]]) == [2, 0, None]


@pytest.mark.parametrize(("prompt", "completion"), [("1+1?", "3"), (CHAT, [{"role": "assistant", "content": "3"}])])
def test_a_trl_batch_function_works_unchanged(prompt, completion):
    def reward(completions, answer, **kwargs):
        assert completions[1] == completion and answer == ["2"] * 3 and kwargs["prompts"] == [prompt] * 3
        assert (kwargs["trainer_state"].global_step, kwargs["trainer_state"].max_steps) == (3, 9)
        return [ids[0] + level for ids, level in zip(kwargs["completion_ids"], kwargs["level"], strict=True)]

    assert totals(reward, prompt) == [0, 2, 4]


def test_trls_logging_callbacks_record_numbers(caplog):
    def reward(completions, log_metric, **kwargs):
        log_metric("share", 0.5), kwargs["log_extra"]("read", completions)
        return list(map(int, completions))

    scoring._warn_once.cache_clear()
    assert totals(reward) == [2, 3, 2] and caplog.text.count("read is not logged") == 1
    assert scored(reward)[0].rewards == {"reward": 2, "share": 0.5}


def test_an_episode_gains_nothing_from_a_penalty_that_failed():
    assert totals([lambda: 1, lambda level: [-1, float("nan"), None][level]]) == [0, None, 1]


def test_a_dict_with_a_score_is_that_score_and_the_rest_is_logged():
    def verl():
        return {"score": -1, "acc": True, "length": 30, "pred": "7"}

    assert (scored(verl)[0].reward, scored(verl)[0].rewards) == (-1, {"verl": -1, "acc": 1, "length": 30})


def test_verls_ground_truth_is_the_answer():
    task = Task({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "2"}}, "test")
    given = resolve_rewards(["final_number", lambda completions, ground_truth: list(map(int, ground_truth))])
    check_rewards(given, [task])
    assert score(given, [Episode((1, 0), task, (Turn((1,), (2,), "2"),))], 1, 1)[0].reward == 3


@pytest.mark.parametrize(("text", "total"), [("1+1</think>\n<answer>2</answer>", 2), ("It is 2", 0)])
def test_built_in_rewards_know_that_the_template_opened_the_thoughts(text, total):
    episode = Episode((1, 0), episodes()[0].task, (Turn((1,), (2,), text, opening="<think>\n"),))
    assert score(resolve_rewards("final_number,format"), [episode], 1, 1)[0].reward == total


def test_a_trl_function_of_ids_alone_is_a_batch_function():
    assert totals(lambda completion_ids, **kwargs: [ids[0] for ids in completion_ids]) == [0, 1, 2]
    assert totals(lambda completion, **kwargs: int(completion)) == [2, 3, 2]


def test_async_rewards_run_concurrently_even_inside_a_running_loop():
    barrier = asyncio.Barrier(3)

    async def single(level):
        await asyncio.wait_for(barrier.wait(), 30)
        return level

    async def batched(completions, **kwargs):
        return np.array([float(text) for text in completions])

    async def notebook():
        return totals([single, batched])

    assert asyncio.run(notebook()) == [2, 4, 4]


def fragile(level):
    return 1 / (level - 1)


async def fragile_async(level):
    return fragile(level)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (fragile, r"fragile failed on rows.jsonl, line 2: ZeroDivisionError.*test_scoring.py, line"),
        (fragile_async, "fragile_async failed on rows.jsonl, line 2: ZeroDivisionError"),
        (lambda level: [1, float("inf"), 0][level], "returned inf on rows.jsonl, line 2"),
        (lambda: "1", "must return a number"),
        (lambda: [1.0], "must return a number"),
        (lambda completions: [0] * 4, "4 scores for 3 completions"),
        (lambda completions: 1.0, "must return a list"),
    ],
)
def test_a_failing_reward_stops_the_run_and_is_named(reward, message):
    with pytest.raises(InputError, match=message):
        totals(reward)


def test_a_missing_column_is_found_before_any_scoring():
    with pytest.raises(InputError, match=r"line 1: there is no column 'levl'.*Did you mean 'level'"):
        check_rewards(resolve_rewards(lambda levl: 0), [episode.task for episode in episodes()])
