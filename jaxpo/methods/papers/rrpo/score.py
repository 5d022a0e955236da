"""The score slots: alignment with a prompt's anchors, and the control that counts shared tokens."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxpo import Context, Episode, Metrics, Slot, Task, data
from jaxpo.data import tasks_for_step
from jaxpo.errors import require

from .anchors import Strata, brings_anchors, identity, make_anchors, reference_ids, set_sizes
from .embedding import embed, prompt_for
from .head import Projection, alignment, fit, project, require_better_than_chance

if TYPE_CHECKING:
    from jaxtyping import Float, Int

_PROMPTS_AT_ONCE = 16


class AnchorSpace(NamedTuple):
    """The frozen head, and the projected anchors of every row that has been drawn."""

    head: Float[np.ndarray, "D K"]
    centre: Float[np.ndarray, " D"]
    row_of: dict[str, int]
    anchors: Float[np.ndarray, "R A K"]
    side: Int[np.ndarray, "R A"]

    def adding(
        self, names: Sequence[str], hidden: Float[np.ndarray, "B A D"], side: Int[np.ndarray, "B A"]
    ) -> AnchorSpace:
        row_of = self.row_of | {name: row for row, name in enumerate(names, len(self.row_of))}
        anchors = np.concatenate([self.anchors, *(project(self.head, one - self.centre)[None] for one in hidden)])
        return self._replace(row_of=row_of, anchors=anchors, side=np.concatenate([self.side, side]))


def anchored(strata: Strata, how: Projection, *, fitted: bool = True, shuffled: bool = False) -> Slot:
    """Score: `tau` times the alignment. Its `init` fits the head on the prompts that the run draws first."""
    # Evaluation drops its state, and would make the same held-out anchors again each time.
    held_out: weakref.WeakKeyDictionary[Any, dict[tuple[str, ...], AnchorSpace]] = weakref.WeakKeyDictionary()

    def anchor_sets(
        tasks: Sequence[Task], space: AnchorSpace, ctx: Context
    ) -> tuple[Float[np.ndarray, "B A D"], Int[np.ndarray, "B A"]]:
        size = min(ctx.training.batch_size, _PROMPTS_AT_ONCE)
        # The last part is filled with repeats, so that the number of new prompts changes no compiled shape.
        filled = [dataclasses.replace(tasks[i % len(tasks)], id=i) for i in range(math.ceil(len(tasks) / size) * size)]
        side = np.zeros((len(filled), space.side.shape[1]), np.int8)
        hidden = np.zeros((*side.shape, len(space.head)), np.float32)
        for start in range(0, len(filled), size):
            part, answers = slice(start, start + size), []
            for task, anchors in zip(filled[part], make_anchors(filled[part], strata, ctx), strict=True):
                sides = [sign for _, sign in anchors]
                rng = np.random.RandomState([ctx.seed, int(identity(task.row)[8:], 16)])
                side[task.id, : len(sides)] = rng.permutation(sides) if shuffled else sides
                answers += [(task, ids) for ids, _ in anchors]
            if answers:
                hidden[part][side[part] != 0] = embed(answers, how.encoder, ctx)
        return hidden[: len(tasks)], side[: len(tasks)]

    def init(ctx: Context, must_beat_chance: bool = fitted and not shuffled) -> AnchorSpace:
        everything = list(itertools.chain(*ctx.splits.values()))
        chosen = _first_prompts(strata, how.projection_prompts, fitted, ctx)
        has_use = strata == Strata() or not all(brings_anchors(task.row) for task in everything)
        require(
            has_use, "--strata, --quota and --wrong-reference do not apply, since every row brings its own anchors."
        )
        reader = ctx.frozen(how.encoder) if how.encoder else ctx
        if how.encoder:
            for task in everything:
                prompt_for(task, reader)

        width, size = reader.hidden_size, how.projection_size
        head = np.asarray(jax.random.normal(ctx.key, (width, size))) / math.sqrt(width)
        most = max(sum(set_sizes(task.row, strata)) for task in everything)
        space = AnchorSpace(
            head, np.zeros(width, np.float32), {}, np.zeros((0, most, size), np.float32), np.zeros((0, most), np.int8)
        )
        if ctx.resuming:
            return space
        ctx.say(f"Making anchors for {len(chosen)} prompts, to set up the projection head.")
        hidden, side = anchor_sets(chosen, space, ctx)
        usable = side.any(axis=1)
        require(
            usable.sum() >= (2 if fitted else 1), "Too few prompts got anchors: nearly all the references begin alike."
        )
        centre = hidden[side != 0].mean(axis=0)  # the direction that all states share would swamp their differences
        head, metrics = fit(head, hidden[usable] - centre, side[usable], how) if fitted else (head, {})
        if must_beat_chance:
            require_better_than_chance(metrics)
        ctx.record_set_up({f"projection/{name}": value for name, value in metrics.items()})
        return space._replace(head=head, centre=centre).adding([identity(task.row) for task in chosen], hidden, side)

    def covering(space: AnchorSpace, tasks: dict[str, Task], ctx: Context) -> AnchorSpace:
        new = [name for name in tasks if name not in space.row_of]
        return space.adding(new, *anchor_sets([tasks[name] for name in new], space, ctx)) if new else space

    def step(
        space: AnchorSpace, episodes: Sequence[Episode], ctx: Context
    ) -> tuple[AnchorSpace, list[Episode], Metrics]:
        names = [identity(episode.task.row) for episode in episodes]
        tasks = {name: episode.task for name, episode in zip(names, episodes, strict=True)}
        if ctx.evaluating:
            known = held_out.setdefault(ctx.data, {})
            if tuple(names) not in known:
                empty = space._replace(row_of={}, anchors=space.anchors[:0], side=space.side[:0])
                known[tuple(names)] = covering(empty, tasks, ctx)
            space = known[tuple(names)]
        else:
            space = covering(space, tasks, ctx)
        at = [space.row_of[name] for name in names]
        hidden = embed([(episode.task, tuple(episode.completion_ids)) for episode in episodes], how.encoder, ctx)
        z = project(space.head, hidden - space.centre)
        scores = (how.tau * np.asarray(alignment(z, space.anchors[at], space.side[at], tau=how.tau))).tolist()
        scored = [
            dataclasses.replace(episode, reward=None if math.isnan(score) else score)
            for episode, score in zip(episodes, scores, strict=True)
        ]
        return space, scored, {"no_anchors": len({e.group for e in scored if e.reward is None})}

    return Slot(init, step)


def token_overlap(episodes: Sequence[Episode], ctx: Context) -> list[Episode]:
    """Score: the F1 between a completion's tokens and its reference's, in any order."""
    encoder, scored = ctx.encoder, []
    for episode in episodes:
        right = collections.Counter(reference_ids(episode.task.row, encoder, ctx.sampling.max_new_tokens + 1))
        given = collections.Counter(token for token in episode.completion_ids if token not in encoder.stop_ids)
        f1 = 2 * (given & right).total() / (given.total() + right.total())
        scored.append(dataclasses.replace(episode, reward=f1))
    return scored


def _first_prompts(strata: Strata, count: int, fitted: bool, ctx: Context) -> list[Task]:
    """Different prompts that a head can learn from, in the order of the run, which so reuses their anchors."""
    references = set()
    for task in ctx.data:
        references.add(reference_ids(task.row, ctx.encoder, ctx.sampling.max_new_tokens))
        if len(references - {()}) > 1:
            break
    else:
        all_own = all(brings_anchors(task.row) for task in ctx.data)
        require(all_own, "Negative anchors come from other rows' references, so at least two must differ.")
    usable = [task for task in tasks_for_step(ctx.data, len(ctx.data), ctx.seed, 1) if all(set_sizes(task.row, strata))]
    require(usable, "No training row has both positives and negatives.")
    # The loss leaves each anchor out of its own set, so a set of one teaches nothing.
    chosen = {
        str(data.prompt_of(task.row)): task for task in usable if not fitted or max(set_sizes(task.row, strata)) > 1
    }
    require(
        len(chosen) >= 2 or not fitted,
        "Fitting the head takes two prompts with two anchors on one side. Add some, or pass --control untrained.",
    )
    return list(chosen.values())[:count]
