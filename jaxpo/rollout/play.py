"""Episodes in an environment, all a turn at a time. A conversation that only grows trains as one row."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxpo.data import rows, thoughts
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import Ids
from jaxpo.devices import hosts, meter
from jaxpo.errors import InputError, require
from jaxpo.rollout.environment import Environment, step_all
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.usercode import describe_failure

logger = logging.getLogger("jaxpo")


class Position(NamedTuple):
    """An episode that is about to act. `written` tokens of the action are already at the end of its context."""

    episode: Episode
    context: Ids
    state: Any
    written: int = 0


# From the number of the round and the positions that are still in play, by their index, to a turn for each.
Actor = Callable[[int, Mapping[int, Position]], Sequence[Turn]]


def branch_point(episode: Episode, turn: int, token: int) -> Position:
    """The episode as it stood before this token of this turn."""
    require(0 <= turn < len(episode.turns), f"An episode of {len(episode.turns)} turns has no turn {turn}.")
    cut = episode.turns[turn]
    require(0 <= token < len(cut.ids), f"A turn of {len(cut.ids)} tokens has no token {token}.")
    ids, logp = cut.ids[:token], cut.logp and cut.logp[:token]
    entropy, support = cut.entropy and cut.entropy[:token], cut.support and cut.support[:token]
    stem = dataclasses.replace(cut, ids=ids, logp=logp, entropy=entropy, support=support, text="", feedback=None)
    turns = (*episode.turns[:turn], stem) if token > 0 else episode.turns[:turn]
    shared = sum(len(turn.ids) for turn in turns)
    lineage = tuple((owner, min(end, shared)) for owner, end in (*episode.lineage, (episode.id, shared)))
    stump = Episode(episode.id, episode.task, turns, preface=episode.preface, lineage=lineage)
    is_amid_action = stump.turns and stump.turns[-1].feedback is None
    return Position(stump, cut.context + ids, cut.state, len(stump.completion_ids) if is_amid_action else 0)


def play(
    environment: Environment | None,
    starts: Sequence[Position],
    act: Actor,
    encoder: Encoder,
    longest_context: int,
    may_fail: bool = False,
) -> list[Episode]:
    """Without an environment, one action ends an episode. Many failures stop the run, unless they `may_fail`."""
    playing, episodes, number = dict(enumerate(starts)), [start.episode for start in starts], 0
    opening_of = functools.cache(encoder.opening)  # a group shares its context
    while playing:
        for (index, position), turn in zip(playing.items(), act(number, playing), strict=True):
            if (opening := opening_of(position.context)) or position.state is not None:
                turn = dataclasses.replace(turn, state=position.state, opening=opening)
            if position.written:  # decoded whole, because the branch may have cut a character or lost a space
                ids = position.context[-position.written :] + turn.ids
                text = encoder.tokenizer.decode(ids[:-1] if ids[-1] in encoder.stop_ids else ids)
                turn = dataclasses.replace(turn, text=text)
            episodes[index] = dataclasses.replace(position.episode, turns=(*position.episode.turns, turn))
        if environment is None:
            break
        moves = [(playing[i].state, episodes[i].reply) for i in playing]
        with meter.phase("environment"):
            results = hosts.shared_out(lambda own: step_all(environment, own), moves, list(playing))
        acted, playing, number = list(playing), {}, number + 1
        for index, result in zip(acted, results, strict=True):
            episodes[index], context = _answered(episodes[index], result, environment.turns, encoder, longest_context)
            if episodes[index].ending is None:
                playing[index] = Position(episodes[index], context, result[0])
    _report_failures(episodes, may_fail)
    return episodes


def expert_actor(environment: Environment, encoder: Encoder) -> Actor:
    def turn(position: Position) -> Turn:
        assert environment.expert is not None
        with rows.located(position.episode.task):
            try:
                action = environment.expert(position.state)
                ids = _as_action(action, position.context, encoder)
                return Turn(position.context, encoder.stopped(ids), _closed(action, position.context, encoder))
            except Exception as error:
                raise InputError(f"the environment's expert failed: {describe_failure(error)}") from error

    return lambda number, playing: list(map(turn, playing.values()))


def _closed(action: str, context: Ids, encoder: Encoder) -> str:
    """An action that no model wrote, after the end of any thoughts that the template opened."""
    is_open = encoder.opening(context) and thoughts.CLOSE not in action
    return f"{thoughts.NONE}{action}" if is_open else action


def _as_action(action: str, context: Ids, encoder: Encoder) -> Ids:
    return encoder.encode(encoder.literal(_closed(action, context, encoder)))


def _answered(episode: Episode, result: Any, turns: int, encoder: Encoder, longest_context: int) -> tuple[Episode, Ids]:
    """The episode with its feedback, and either its ending or its next context."""
    if isinstance(result, str):
        return dataclasses.replace(episode, ending="error", error=result, excluded=True), ()
    *earlier, last = episode.turns
    episode = dataclasses.replace(episode, turns=(*earlier, dataclasses.replace(last, feedback=result[1])))
    if result[1].done or sum(feedback.takes_turn for feedback in episode.feedback) >= turns:
        return dataclasses.replace(episode, ending="done" if result[1].done else "turns"), ()
    with rows.located(episode.task):
        context = last.context + last.ids
        if result[1].instead is not None:
            # A branch's stem stays, because a history has already read it.
            context = last.context + encoder.stopped(_as_action(result[1].instead, last.context, encoder))
        context += encoder.between(episode.task.row, context[-1], result[1].observation)
    if len(context) > longest_context:
        return dataclasses.replace(episode, ending="context"), ()
    return episode, context


def _report_failures(episodes: Sequence[Episode], may_fail: bool) -> None:
    if failed := [episode for episode in episodes if episode.ending == "error"]:
        summary = f"The environment failed in {len(failed)} of {len(episodes)} episodes"
        cause = f"The first was on {failed[0].task.place}: {failed[0].error}."
        # Branches share a state, so many of them may fail for one cause.
        is_rare = sum(not episode.lineage for episode in failed) <= max(len(episodes) // 2, 1)
        require(is_rare or may_fail, f"{summary}. {cause}")
        logger.warning("%s, which are left out. %s", summary, cause)
