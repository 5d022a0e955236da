"""What a policy did on a task, token for token."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxpo.codec import stored_by_name
from jaxpo.data import thoughts
from jaxpo.data.sources import Task
from jaxpo.rollout.environment import Feedback


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Turn:
    """One stretch of generated tokens.

    Attributes:
        context: Exactly the ids that the model saw before the turn.
        ids: The ids it produced, with the stop token if there is one.
        text: Those ids as text, without special tokens. A stem has none; the turn that ends its answer has it all.
        finish: "stop" if it produced a stop token or a stop string, "length" if it was cut off.
        logp: The sampler's log-probability of each id; None for a demonstration.
        temperature: The temperature of `logp`, which is 1 for greedy sampling.
        min_tokens: How many of the first ids were drawn with the stop tokens banned.
        feedback: The environment's answer. The stem of a branch within a turn has none.
        state: The environment's state before the turn.
        opening: What the chat template wrote of this answer: the tag that opens its thoughts, or nothing.
        entropy: That of the distribution from which each id was drawn.
        support: Under top-k, top-p or min-p: from how many of the likeliest tokens each id was drawn.
    """

    context: tuple[int, ...]
    ids: tuple[int, ...]
    text: str = ""
    finish: Literal["stop", "length"] = "stop"
    logp: tuple[float, ...] | None = None
    temperature: float = 1.0
    min_tokens: int = 0
    feedback: Feedback | None = None
    state: Any = dataclasses.field(default=None, repr=False, compare=False)
    opening: str = ""
    entropy: tuple[float, ...] | None = dataclasses.field(default=None, repr=False, compare=False)
    support: tuple[int, ...] | None = None


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Episode:
    """One attempt at a task. Change one with `dataclasses.replace`.

    Attributes:
        id: Unique in the run: the step, and a count within it. The episode's random key derives from it.
        task: What was attempted. Episodes whose tasks have the same id form a group.
        turns: One turn, unless an environment answered in between.
        scored: Whether the method's score slot has seen it.
        reward: None until it is scored, and afterwards if no reward function gave a score.
        rewards: The named parts of the reward, before weighting.
        columns: Numbers that a slot added, which a loss may ask for by name.
        excluded: Its tokens are not trained on, though its reward still counts in its group.
        ending: In an environment: whether it was "done", ran out of "turns" or "context", or met an "error".
        error: What that error was.
        preface: Text that the policy was shown before the prompt.
        lineage: For a branch, the id of each ancestor, oldest first, and up to which generated token it is theirs.
        weights: The weight of each of the `rewards` that counts in the sum.
    """

    id: tuple[int, int]
    task: Task
    turns: tuple[Turn, ...]
    scored: bool = False
    reward: float | None = None
    rewards: Mapping[str, float] = dataclasses.field(default_factory=dict)
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    excluded: bool = False
    ending: Literal["done", "turns", "context", "error"] | None = None
    error: str | None = None
    preface: str = ""
    lineage: tuple[tuple[tuple[int, int], int], ...] = ()
    weights: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @property
    def group(self) -> int:
        return self.task.id

    @property
    def completion(self) -> str:
        """The text of the last answer."""
        return "".join(turn.text for turn in self._last_answer())

    @property
    def opening(self) -> str:
        """What the chat template wrote before the completion."""
        return self._last_answer()[0].opening

    @property
    def reply(self) -> str:
        """The completion without its thoughts. It is empty if they never end."""
        return thoughts.reply(self.opening + self.completion)

    @property
    def completion_ids(self) -> list[int]:
        return [token for turn in self._last_answer() for token in turn.ids]

    @property
    def length(self) -> int:
        """Generated tokens, over all turns."""
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def inherited(self) -> int:
        """How many of those an ancestor generated."""
        return self.lineage[-1][1] if self.lineage else 0

    @property
    def is_truncated(self) -> bool:
        """Whether any of its answers was cut off."""
        ends = [turn for turn in self.turns[:-1] if turn.feedback is not None]
        return any(turn.finish == "length" for turn in (*ends, self.turns[-1]))

    @property
    def feedback(self) -> list[Feedback]:
        """The environment's answer to each action."""
        return [turn.feedback for turn in self.turns if turn.feedback is not None]

    def is_from_before(self, step: int) -> bool:
        """Whether an earlier step sampled it, as it did one from a replay buffer."""
        return 0 < self.id[0] < step

    def _last_answer(self) -> tuple[Turn, ...]:
        """The last turn, and those that it continues with nothing in between, as a branch continues its stem."""
        first = len(self.turns) - 1
        while first and self.turns[first].context == self.turns[first - 1].context + self.turns[first - 1].ids:
            if self.turns[first - 1].feedback is not None:
                break
            first -= 1
        return self.turns[first:]


def by_group(episodes: Iterable[Episode]) -> dict[int, list[Episode]]:
    """The episodes of each group. Groups and their members keep the order in which they came."""
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return groups
