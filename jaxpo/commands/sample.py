"""`jaxpo sample`: a model's answers to prompts that the user types."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxpo.commands.options import Option, options_of, resolve
from jaxpo.context.context import Context
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.data import rows, tokenize
from jaxpo.data.sources import Task
from jaxpo.errors import require, require_at_least
from jaxpo.rollout.generate import Sampling
from jaxpo.runs import folder, kept

_OF_INPUTS = ("chat", "system", "thinking", "tokenizer", "stop_ids", "seed", "dtype", "mesh")
_OF_THE_RUN = ("chat", "system", "thinking", "dtype", "max_new_tokens", "stop")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answers:
    """Sample from a run or any other model. It asks for one prompt after another, unless it is given one.

    Attributes:
        samples: Completions for each prompt.
    """

    samples: int = 1
    sampling: Sampling = dataclasses.field(default_factory=Sampling)


def sample_options() -> dict[str, Option]:
    return options_of(Answers) | {name: own for name, own in options_of(Inputs).items() if name in _OF_INPUTS}


def sample(model: str | os.PathLike[str], prompt: str | Sequence[Mapping[str, Any]], /, **options: Any) -> list[str]:
    """Completions of a prompt or a conversation. A run brings its own chat settings, length and stop strings."""
    return sampler(model, options)(prompt)


def sampler(model: str | os.PathLike[str], options: Mapping[str, Any]) -> Callable[[Any], list[str]]:
    """The weights load at its first call, and stay."""
    if folder.is_run(path := kept.locate(model).path):
        arguments = folder.read_record(path)["arguments"]
        options = {name: arguments[name] for name in _OF_THE_RUN if arguments.get(name) is not None} | dict(options)
    resolved = resolve(sample_options(), options, "sample")
    settings = resolved.call(Answers)
    require_at_least(1, samples=settings.samples)
    require(
        settings.samples == 1 or settings.sampling.temperature, "--temperature 0 would make all --samples the same."
    )
    inputs = Inputs(model=os.fspath(model), data="", **{name: resolved.values[name] for name in _OF_INPUTS})
    setup = Setup(inputs, Training(), tokenize.prompt_rows(settings.sampling.max_new_tokens), {})
    ctx, chat = (
        Context(setup, sampling=settings.sampling),
        setup.pretrained.chats if inputs.chat is None else inputs.chat,
    )

    def answers(prompt: Any) -> list[str]:
        task = rows.adapt(Task({"prompt": prompt}, "the prompt"), {}, chat, inputs.system)
        with rows.located(task):
            rows.check_prompt(task.row)
        return [episode.opening + episode.completion for episode in ctx.sample([task], settings.samples)]

    return answers
