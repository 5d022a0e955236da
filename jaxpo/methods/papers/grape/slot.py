"""The score slot: judge every item, keep the average confidences, weigh, and revise."""

import collections
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from jaxpo import Context, Episode, Metrics, Slot, by_group
from jaxpo.errors import require, require_at_least
from jaxpo.rewards import score
from jaxpo.usercode import Function

from .judges import EndpointJudge, FunctionJudge, Judgement, ModelJudge, failure, load_judge
from .revision import critique, revision_task
from .rubrics import Item, Rubric, about, read_rubric
from .weighting import weighted_reward

PATIENCE = 64

logger = logging.getLogger("jaxpo")


class Tally(NamedTuple):
    """One item's history in one category."""

    confidence: float = 0.0  # the mean over the judgements that succeeded
    judged: int = 0
    failing: int = 0  # the failures since the last success

    def after(self, judgement: Judgement) -> "Tally":
        if judgement.failed:
            return self._replace(failing=self.failing + 1)
        return Tally(self.confidence + (judgement.confidence - self.confidence) / (self.judged + 1), self.judged + 1)


Weighting = Literal["confidence", "uniform"]
Tallies = dict[str, Tally]
Judgements = dict[tuple[int, int], dict[str, Judgement]]  # by episode id, then by item label


def rubric(
    path: str | os.PathLike[str],
    *,
    judge: str | Function | None = None,
    weighting: Weighting = "confidence",
    revisions: int = 0,
    judge_patience: int = PATIENCE,
) -> Slot:
    """Score: the weighted mean of a rubric's items. The arguments are those of `grape`."""
    require(weighting in get_args(Weighting), f"--weighting must be confidence or uniform, not {weighting!r}.")
    require(
        revisions == 0 or revisions >= 2, f"--revisions {revisions} makes no group to compare. Use 0, or 2 or more."
    )
    require_at_least(1, judge_patience=judge_patience)
    file = read_rubric(Path(path).expanduser())
    items = list(itertools.chain(*file.categories.values()))
    if judged := [item.label for item in items if item.criterion]:
        require(judge is not None, f"{path}: {judged[0]} has a criterion, so it needs a --judge.")
    else:
        unused = {
            "judge": judge is not None,
            "weighting": weighting != "confidence",
            "judge-patience": judge_patience != PATIENCE,
        }
        for name, given in unused.items():
            require(not given, f"--{name} would do nothing, because no item of {path} has a criterion to judge.")
    scorer = _Scorer(file, None if judge is None else load_judge(judge), weighting, judge_patience)

    def init(ctx: Context) -> Tallies:
        file.check(itertools.chain(*ctx.rows.values()))
        if scorer.judge is not None:
            tasks = itertools.chain(*ctx.rows.values())
            scorer.judge.check((task for task in tasks if any(item.criterion for item in file.items_for(task))), ctx)
        ctx.depends_on("--rubric", file.text)
        return {item.label: Tally() for item in items}

    def step(tallies: Tallies, episodes: Sequence[Episode], ctx: Context) -> tuple[Tallies, list[Episode], Metrics]:
        tallies, scored, judgements = scorer.score(tallies, episodes, ctx)
        metrics: Metrics = {}
        if revisions and not ctx.evaluating:
            revised, too_long = scorer.revise(tallies, scored, judgements, revisions, ctx)
            tallies, revised, more = scorer.score(tallies, revised, ctx)
            metrics = _revision_metrics(revised, too_long)
            scored, judgements = scored + revised, judgements | more
        if ctx.evaluating:  # a held-out episode has no group to take a failed item's score from
            partial = {id for id, own in judgements.items() if any(judgement.failed for judgement in own.values())}
            scored = [dataclasses.replace(e, reward=None) if e.id in partial else e for e in scored]
        failed = sum(judgement.failed for own in judgements.values() for judgement in own.values())
        return tallies, scored, metrics | scorer.summarise(tallies) | {"failed_judgements": failed}

    return Slot(init, step)


@dataclasses.dataclass(frozen=True)
class _Scorer:
    file: Rubric
    judge: FunctionJudge | ModelJudge | EndpointJudge | None
    weighting: Weighting
    patience: int

    def weights(self, items: Sequence[Item], tallies: Tallies) -> dict[str, float]:
        is_uniform = self.weighting == "uniform"
        return {item.label: item.weight * (1 if is_uniform else tallies[item.label].confidence) for item in items}

    def score(
        self, tallies: Tallies, episodes: Sequence[Episode], ctx: Context
    ) -> tuple[Tallies, list[Episode], Judgements]:
        """The averages take in these episodes before they weigh them, so the first step has weights too."""
        cases = [(episode, item) for episode in episodes for item in self.file.items_for(episode.task)]
        judgements = self._judge(cases, ctx)
        tallies = self._tally(tallies, cases, judgements, ctx)
        scored = {}
        for group in by_group(episodes).values():
            weights = self.weights(self.file.items_for(group[0].task), tallies)
            scores = np.array([[judgements[episode.id][label].score for label in weights] for episode in group])
            totals = weighted_reward(scores, np.array(list(weights.values()))).tolist()
            for episode, reward, row in zip(group, totals, scores.tolist(), strict=True):
                parts = {label: score for label, score in zip(weights, row, strict=True) if not math.isnan(score)}
                scored[episode.id] = dataclasses.replace(
                    episode, reward=None if math.isnan(reward) else reward, rewards=parts
                )
        return tallies, [scored[episode.id] for episode in episodes], judgements

    def revise(
        self, tallies: Tallies, drafts: Sequence[Episode], judgements: Judgements, count: int, ctx: Context
    ) -> tuple[list[Episode], int]:
        """`count` revisions of each group's worst draft, and the number of drafts that were too long to revise."""
        tasks = []
        for group in by_group(draft for draft in drafts if draft.reward is not None and not draft.lineage).values():
            worst = min(group, key=lambda draft: draft.reward or 0.0)
            items = self.file.items_for(worst.task)
            if feedback := critique(items, judgements[worst.id], self.weights(items, tallies)):
                tasks.append(revision_task(worst, feedback, ctx))
        return ctx.sample([task for task in tasks if task is not None], count), tasks.count(None)

    def summarise(self, tallies: Tallies) -> Metrics:
        """Each judged item's average confidence, and each item's share of its category's reward."""
        metrics: Metrics = {}
        for items in self.file.categories.values():
            seen = [item for item in items if tallies[item.label].judged]
            metrics |= {f"confidence/{item.label}": tallies[item.label].confidence for item in seen if item.criterion}
            weights = self.weights(seen, tallies)
            if total := sum(weights.values()):
                metrics |= {f"weight/{label}": weight / total for label, weight in weights.items()}
        return metrics

    def _judge(self, cases: Sequence[tuple[Episode, Item]], ctx: Context) -> Judgements:
        found: Judgements = collections.defaultdict(dict)
        # Programs first: they are cheap, and an error in one stops the run.
        for label, item in {item.label: item for _, item in cases if item.reward}.items():
            episodes = [episode for episode, own in cases if own.label == label]
            for episode, judgement in zip(episodes, _run_program(item, episodes, ctx), strict=True):
                found[episode.id][label] = judgement
        asked = [(episode, item) for episode, item in cases if item.criterion]
        for (episode, item), judgement in zip(asked, self.judge(asked, ctx) if self.judge else [], strict=True):
            found[episode.id][item.label] = judgement
        return found

    def _tally(
        self, tallies: Tallies, cases: Sequence[tuple[Episode, Item]], judgements: Judgements, ctx: Context
    ) -> Tallies:
        tallies, causes = dict(tallies), []
        for episode, item in cases:
            judgement = judgements[episode.id][item.label]
            tallies[item.label] = tallies[item.label].after(judgement)
            if judgement.failed and item.criterion:
                causes.append(f"{item.label} on {episode.task.place}: {judgement.reasoning}")
                streak = f"The judge failed on one item {self.patience} times in a row, which is --judge-patience."
                require(tallies[item.label].failing < self.patience, f"{streak} The last was {causes[-1]}")
        if causes:
            logger.warning(
                "Step %d: %d of the judge's answers failed. The last was %s", ctx.step, len(causes), causes[-1]
            )
        return tallies


def _run_program(item: Item, episodes: Sequence[Episode], ctx: Context) -> list[Judgement]:
    """A program is always fully confident."""
    assert item.reward is not None
    with about(f"Rubric item {item.label}"):
        scored = score([item.reward], episodes, ctx.step, ctx.training.steps)
        for episode in scored:
            problem = f"{item.reward.name} returned {episode.reward} on {episode.task.place}."
            require(episode.reward is None or 0 <= episode.reward <= 1, f"{problem} A score must be from 0 to 1.")
    return [failure("it gave no score") if e.reward is None else Judgement(e.reward, 1.0) for e in scored]


def _revision_metrics(revised: Sequence[Episode], too_long: int) -> Metrics:
    """The method's own means leave revisions out."""
    scores = [episode.reward for episode in revised if episode.reward is not None]
    counts = {"groups": len(by_group(revised)), "too_long": too_long, "unscored": len(revised) - len(scores)}
    means = {"score": float(np.mean(scores))} if scores else {}
    return {f"revision/{name}": value for name, value in (means | counts).items()}
