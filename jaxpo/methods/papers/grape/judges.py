"""The kinds of judge: the user's function, and a local model or an endpoint that is asked for yes or no."""

import dataclasses
import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpo import Context, Endpoint, Episode, InputError, Task, Turn, data, to_batch
from jaxpo.data import Encoder
from jaxpo.errors import require
from jaxpo.rewards import call_each
from jaxpo.usercode import Function, describe_failure, load_function, name_of

from .rubrics import Item, about

_OFFERED = ("criterion", "item", "prompt", "completion", "completion_ids", "episode")
_QUESTION = "Request:\n{prompt}\n\nResponse:\n{completion}\n\n{criterion} Answer Yes or No."
_QUESTIONS_PER_PASS = 8


class Judgement(NamedTuple):
    """A failed one has a NaN score, and the cause as its reasoning."""

    score: float
    confidence: float
    reasoning: str = ""

    @property
    def failed(self) -> bool:
        return math.isnan(self.score)


def failure(cause: str) -> Judgement:
    return Judgement(math.nan, math.nan, cause)


@dataclasses.dataclass(frozen=True)
class FunctionJudge:
    function: Function

    def check(self, tasks: Iterable[Task], ctx: Context) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        named = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for task in tasks:
            with data.located(task):
                for name in named:
                    if name not in _OFFERED:
                        data.column(task.row, name, f"the judge (also offered: {', '.join(_OFFERED)})")

    def __call__(self, cases: Sequence[tuple[Episode, Item]], ctx: Context) -> list[Judgement]:
        return ctx.share_out(self._judge, cases)

    def _judge(self, cases: Sequence[tuple[Episode, Item]]) -> list[Judgement]:
        episodes = [episode for episode, _ in cases]
        more = [{"criterion": item.criterion_for(episode.task.row), "item": item.name} for episode, item in cases]
        results = call_each(self.function, episodes, more, f"The judge {name_of(self.function)}")
        return [self._read(result, *case) for result, case in zip(results, cases, strict=True)]

    def _read(self, result: Any, episode: Episode, item: Item) -> Judgement:
        """A judge that gives up has failed. One that answers in the wrong form has a bug, which stops the run."""
        if result is None or isinstance(result, BaseException):
            return failure("it returned None" if result is None else describe_failure(result))
        problem = (
            f"The judge {name_of(self.function)} returned {result!r:.80} for {item.label} on {episode.task.place}."
        )
        try:
            given = Judgement(**result) if isinstance(result, Mapping) else Judgement(*result)
            require(not any(isinstance(value, str) for value in given[:2]), "")
            numbers = [math.nan if value is None else float(value) for value in given[:2]]
        except (TypeError, ValueError):
            form = "(score, confidence), (score, confidence, reasoning), a dict with those keys, or None"
            raise InputError(f"{problem} It must return {form}.") from None
        require(not any(n < 0 or n > 1 for n in numbers), f"{problem} Score and confidence must be from 0 to 1.")
        if any(map(math.isnan, numbers)):
            return failure(f"it returned {result!r:.80}")
        return Judgement(numbers[0], numbers[1], str(given.reasoning or ""))


@dataclasses.dataclass(frozen=True)
class ModelJudge:
    """The score is `p(Yes) / (p(Yes) + p(No))`, and the confidence is `|p(Yes) - p(No)|`.

    The confidence is therefore low both for a model that is torn and for one that would rather say something else.
    """

    model: str

    def check(self, tasks: Iterable[Task], ctx: Context) -> None:
        with about(f"--judge {self.model}"):
            _answers("Is it?", ctx.frozen(self.model).encoder)

    def __call__(self, cases: Sequence[tuple[Episode, Item]], ctx: Context) -> list[Judgement]:
        judge = ctx.frozen(self.model)
        questions = [question(episode, item, judge.encoder) for episode, item in cases]
        # Members of a group often give the same completion, which is judged once.
        answers = {text: _answers(text, judge.encoder) for text in dict.fromkeys(questions)}
        lengths = {text: max(len(turn.context + turn.ids) for turn in turns) for text, turns in answers.items()}
        limit = judge.max_length
        found = {
            text: failure(f"its prompt takes {length} tokens, and its limit is {limit}")
            for text, length in lengths.items()
            if length > limit
        }
        fitting = sorted((text for text in answers if text not in found), key=lengths.__getitem__)
        for start in range(0, len(fitting), _QUESTIONS_PER_PASS):
            part = fitting[start : start + _QUESTIONS_PER_PASS]
            found |= zip(part, _judge_together([answers[text] for text in part], judge), strict=False)
        return [found[text] for text in questions]


@dataclasses.dataclass(frozen=True)
class EndpointJudge:
    """As `ModelJudge`, from the likeliest first tokens of the reply. A word that is not among them has no chance."""

    endpoint: Endpoint

    def check(self, tasks: Iterable[Task], ctx: Context) -> None:
        ctx.share_out(lambda own: [self.endpoint.check(first_tokens=True) for _ in own], [0])

    def __call__(self, cases: Sequence[tuple[Episode, Item]], ctx: Context) -> list[Judgement]:
        return ctx.share_out(self._judge, [question(episode, item, ctx.encoder) for episode, item in cases])

    def _judge(self, questions: Sequence[str]) -> list[Judgement]:
        judgements = []
        for reply in self.endpoint.ask(questions, max_tokens=1, first_tokens=True):
            chances = [(token.strip().lower(), math.exp(logp)) for token, logp in reply.first_tokens.items()]
            yes, no = (sum(chance for token, chance in chances if token == word) for word in ("yes", "no"))
            neither = failure("neither Yes nor No is among its likeliest answers")
            judgements.append(Judgement(yes / (yes + no), min(abs(yes - no), 1.0)) if yes + no else neither)
        return judgements


def load_judge(judge: str | Function) -> FunctionJudge | ModelJudge | EndpointJudge:
    if (endpoint := Endpoint.named(judge)) is not None:
        return EndpointJudge(endpoint)
    if isinstance(judge, str):
        is_function = re.search(r"\.py(:|$)", judge)
        return FunctionJudge(load_function(judge, {}, "judge")) if is_function else ModelJudge(judge)
    require(callable(judge), f"--judge must be a model or a function, not {judge!r}.")
    return FunctionJudge(judge)


def question(episode: Episode, item: Item, encoder: Encoder) -> str:
    completion, row = encoder.literal(episode.reply), episode.task.row
    return _QUESTION.format(prompt=data.prompt_text(row), completion=completion, criterion=item.criterion_for(row))


def _answers(text: str, encoder: Encoder) -> list[Turn]:
    """Yes and No after the question, in the ids that SFT would teach, but with no stop token."""
    messages, encoder = [{"role": "user", "content": text}], dataclasses.replace(encoder, thinking=False)
    try:
        found = [encoder.demonstration({"prompt": messages, "completion": word}) for word in ("Yes", "No")]
    except InputError:  # no chat template
        found = [encoder.demonstration({"prompt": f"{text}\nAnswer:", "completion": word}) for word in (" Yes", " No")]
    return [Turn(context, ids[:-1]) for ((context, ids),) in found]


def _judge_together(answers: list[list[Turn]], judge: Context) -> list[Judgement]:
    """One pass of a fixed size, for few compilations. A question's answers are a group, so they share its prompt."""
    padded = answers + answers[-1:] * (_QUESTIONS_PER_PASS - len(answers))
    episodes = [Episode((0, 0), Task({}, "", group), (turn,)) for group, turns in enumerate(padded) for turn in turns]
    batch = to_batch(episodes, max(episode.length for episode in episodes))
    yes, no = np.where(batch.mask, judge.inspect(batch), 0).sum(axis=1, dtype=np.float64).reshape(-1, 2).T
    with np.errstate(invalid="ignore"):
        scores, confidences = np.exp(yes - np.logaddexp(yes, no)), np.abs(np.exp(yes) - np.exp(no))
    pairs = zip(scores.tolist(), confidences.tolist(), strict=True)
    return [failure("its logits are not finite") if math.isnan(pair[0]) else Judgement(*pair) for pair in pairs]
