"""Ten-turn episodes with the history's keys and values kept, against reading the whole history at every turn."""

import argparse
import statistics
import sys
import time

import jax
import workload
from runs import print_table

import jaxpo
from jaxpo.rollout.actor import PolicyActor
from jaxpo.rollout.play import play

TURNS, EPISODES, ACTION_TOKENS, OBSERVATION_TOKENS = 10, 8, 16, 64
LEAST_SPEED_UP = 2.0


def wordy() -> jaxpo.Environment:
    prompt = workload.prompts(1)[0]
    feedback = jaxpo.Feedback(" " + " ".join(prompt.split()[:OBSERVATION_TOKENS]))
    return jaxpo.Environment(lambda row: (None, prompt), lambda state, action: (state, feedback), TURNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed rollouts, after one that compiles")
    repeats = parser.parse_args().repeats
    sampling = jaxpo.Sampling(ACTION_TOKENS, ACTION_TOKENS)
    method = jaxpo.methods.tapr(sampling=sampling)
    data = {"data": "sums:below=9", "eval_data": "none", "test_data": "none", "chat": False}
    ctx = jaxpo.setup(method, model=workload.MODEL, env=wordy, **data)
    setup, seconds = ctx.setup, {True: list[float](), False: list[float]()}
    opening = setup.opening(setup.rows["train"][0])
    starts = [opening._replace(episode=jaxpo.Episode((1, n), opening.episode.task, ())) for n in range(EPISODES)]
    for _ in range(repeats + 1):
        for keeps, taken in seconds.items():
            settings = sampling, jax.random.key(0), ACTION_TOKENS
            actor, started = (
                PolicyActor(ctx.models["policy"], ctx.tokenizer, *settings, keeps_history=keeps),
                time.perf_counter(),
            )
            episodes = play(setup.environment, starts, actor, setup.encoder, setup.max_length)
            taken.append(time.perf_counter() - started)
            assert {episode.length for episode in episodes} == {TURNS * ACTION_TOKENS}

    medians = {keeps: statistics.median(taken[1:]) for keeps, taken in seconds.items()}
    table = [
        [
            "Kept" if keeps else "Read again",
            f"{medians[keeps]:.1f}",
            f"{min(timed):.1f}-{max(timed):.1f}",
            f"{first:.1f}",
        ]
        for keeps, (first, *timed) in seconds.items()
    ]
    print_table(["History", "Rollout, s (median)", "Range", "First rollout, s"], table)
    print(f"Keeping it is {medians[False] / medians[True]:.2f} times as fast.")
    if medians[False] < LEAST_SPEED_UP * medians[True]:
        sys.exit(f"Missed the target of {LEAST_SPEED_UP} times.")


if __name__ == "__main__":
    main()
