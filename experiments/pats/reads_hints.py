"""How often a warm start opens a lock under true hints: `python reads_hints.py RUN`."""

import statistics
import sys

from locks import NUMBERS, locks

import jaxpo
from jaxpo.methods.papers.pats.bank import render
from jaxpo.methods.papers.pats.refiners import advice, warning

# From a lock's keys to the hints that are shown.
HINTS = {
    "none": lambda keys: [],
    "every key": lambda keys: list(map(advice, keys)),
    "the first dial's wrong keys": lambda keys: [warning(keys[0][:-1] + n) for n in NUMBERS if n != keys[0][-1]],
}


def main(run: str) -> None:
    method = jaxpo.methods.grpo(reward="env", sampling=jaxpo.Sampling(2))
    setup = jaxpo.setup(method, model=run, env=locks, data="repair:rules=6,bugs=1,rows=256", dtype="float32")
    for name, hints in HINTS.items():
        episodes = []
        for step in range(1, 33):
            ctx = setup.at(step).replace(preface=lambda task, hints=hints: render(hints(task.start)))
            episodes += ctx.replace(sampling=jaxpo.Sampling(2)).sample(ctx.tasks, 8)
        first = statistics.fmean(len(episode.turns) > 1 for episode in episodes)
        opened = statistics.fmean(episode.feedback[-1].reward for episode in episodes)
        print(f"{name}: of {len(episodes)} episodes, {first:.3f} set the first dial and {opened:.3f} open the lock")


if __name__ == "__main__":
    main(sys.argv[1])
