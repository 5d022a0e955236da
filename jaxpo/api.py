"""Train, evaluate and export from Python. Keyword arguments are the command line's flags, with underscores."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxpo import methods
from jaxpo.data import encoding, sources
from jaxpo.errors import InputError, flag, require, require_at_least
from jaxpo.methods.sft import held_out_loss
from jaxpo.options import BUILT_IN, Option, options_of, resolve
from jaxpo.rewards.scoring import RewardSpec, split_weight
from jaxpo.rollout.generate import Sampling
from jaxpo.training import evaluation, folder
from jaxpo.training.context import Context
from jaxpo.training.export import export_run
from jaxpo.training.logs import sample_line
from jaxpo.training.method import Method
from jaxpo.training.objective import Term
from jaxpo.training.resources import Resources, training_sources
from jaxpo.training.run import Run, run
from jaxpo.training.settings import Inputs, Output, Training
from jaxpo.usercode import (
    Function,
    describe_failure,
    find_imported,
    is_built_in,
    load_function,
    name_of,
    reference_to,
    settings_digest,
    source_digest,
)

RECIPES: dict[str, Function] = {"sft": methods.sft, "grpo": methods.grpo}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What to measure.

    Attributes:
        reward: What to score completions with. Without one, the loss on the rows' own completions is measured.
        samples: Completions for each prompt.
        pass_at: The k of each pass@k, as in 1,4. By default 1 and --samples.
        pass_threshold: The reward at which a completion passes.
        temperature: By default 0, which is greedy, for one sample, and 1 for more.
        max_new_tokens: The most tokens in a completion, its stop token included.
        min_new_tokens: Stop tokens are banned until a completion has this many.
        batch_size: The most rows to take at once; by default 64 sequences' worth for each device.
        out: A new JSONL file to write every completion to.
    """

    reward: RewardSpec | None = None
    samples: int = 1
    pass_at: tuple[int, ...] = ()
    pass_threshold: float = 1.0
    temperature: float | None = None
    max_new_tokens: int = Sampling.max_new_tokens
    min_new_tokens: int = Sampling.min_new_tokens
    batch_size: int | None = None
    out: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, samples=self.samples, batch_size=self.batch_size)
        for k in self.pass_at:
            require(1 <= k <= self.samples, f"--pass-at {k} must be between 1 and --samples, which is {self.samples}.")
        require(self.samples == 1 or self.temperature != 0, "--temperature 0 would make all --samples the same.")
        require(self.out is None or not Path(self.out).exists(), f"--out {self.out} already exists.")
        for field in dataclasses.fields(self) if self.reward is None else ():
            require(
                field.name == "batch_size" or getattr(self, field.name) == field.default,
                f"{flag(field.name)} needs a --reward.",
            )


def find_recipe(method: str | Function | Method) -> Function:
    if isinstance(method, Method):
        return lambda: method
    return load_function(method, RECIPES, "method") if isinstance(method, str) else method


def train_options(recipe: Function) -> dict[str, Option]:
    return options_of(Inputs, Output, Training, recipe)


def train(method: str | Function | Method, /, **options: Any) -> Run:
    """Train with `sft`, `grpo`, `file.py:recipe`, a recipe or a method. The same call again resumes.

    A function's hyperparameters are set by `functools.partial`, or as `**{"loss.clip_high": 0.28}`.
    """
    recipe = find_recipe(method)
    resolved = resolve(train_options(recipe), options, f"train {method if isinstance(method, str) else 'METHOD'}")
    inputs, training, output = (resolved.call(group) for group in (Inputs, Training, Output))
    try:
        built = resolved.call(recipe)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The recipe {name_of(recipe)} failed: {describe_failure(error)}") from error
    require(isinstance(built, Method), f"The recipe {name_of(recipe)} must return a Method, such as online(...) makes.")
    if isinstance(method, Method):
        name = f"custom-{settings_digest(method)}"
    else:
        name = reference_to(recipe, method if isinstance(method, str) else None)
    code = resolved.code | ({} if is_built_in(recipe) else {name_of(recipe): source_digest(recipe)})
    if inputs.dtype is None and folder.is_run(out := Path(output.out).expanduser()):
        # The default depends on the machine, and a run keeps the one that it started with.
        inputs = dataclasses.replace(inputs, dtype=folder.read_record(out)["arguments"]["dtype"])
    resources = Resources(inputs, training, built.rows, training_sources(inputs, training))
    return run(built, resources, output, {"method": name} | resolved.arguments, code)


def setup(method: Method, /, **options: Any) -> Context:
    """The context for a loop of your own, from `train`'s options for the model, the data and the optimizer."""
    resolved = resolve(options_of(Inputs, Training), options, "train METHOD")
    inputs, training = resolved.call(Inputs), resolved.call(Training)
    return Context(Resources(inputs, training, method.rows, training_sources(inputs, training)))


def evaluate(run: str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, float]:
    """Mean reward and pass@k with their standard errors, or the loss if there is no reward.

    Given a run, the model, the held-out data, the reward and the lengths are the run's unless they are set.
    """
    if run is not None:
        require("model" not in options, "Give a run or --model, not both.")
        options = _options_of_run(Path(run), options) | options
    resolved = resolve(options_of(Inputs, Evaluation), options, "eval")
    inputs, settings = resolved.call(Inputs), resolved.call(Evaluation)
    row_format = encoding.demonstrations() if settings.reward is None else encoding.prompts(settings.max_new_tokens)
    ctx = Context(
        Resources(inputs, Training(micro_batch_size=settings.batch_size), row_format, {"eval": (inputs.data, "test")}),
        evaluating=True,
    )
    if settings.reward is None:
        tasks = ctx.resources.data["eval"]
        return {"rows": len(tasks), "loss": held_out_loss([Term("sft", BUILT_IN["loss"]["sft"])], tasks, ctx)}

    temperature = float(settings.samples > 1) if settings.temperature is None else settings.temperature
    ctx = ctx.replace(sampling=Sampling(settings.max_new_tokens, settings.min_new_tokens, temperature))
    score = methods.rewards(settings.reward)
    state, tasks = score.init(ctx), ctx.resources.data["eval"]
    _, episodes, _ = score.step(
        state, evaluation.sample_held_out(tasks, ctx, settings.samples, temperature, settings.batch_size), ctx
    )
    if settings.out is not None:
        Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
        lines = (sample_line(dataclasses.replace(episode, scored=True)) for episode in episodes)
        Path(settings.out).write_text("".join(json.dumps(line) + "\n" for line in lines))
    results = {"rows": len(tasks)} | evaluation.summarise_held_out(episodes)
    for k in settings.pass_at or sorted({1, settings.samples}):
        results |= evaluation.pass_at(k, episodes, settings.pass_threshold)
    return results


def export(
    run: str | os.PathLike[str], /, *, out: str | os.PathLike[str], dtype: Literal["float32", "bfloat16"] = "float32"
) -> Path:
    """Write a run's newest checkpoint as a folder that transformers opens.

    Args:
        out: A new or empty folder.
        dtype: The type of the weights. bfloat16 halves the size, and rounds away the smallest updates.
    """
    require(dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {dtype!r}.")
    return export_run(Path(run).expanduser(), Path(out).expanduser(), dtype)


def _options_of_run(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    record = folder.read_record(path)
    arguments = record["arguments"]
    inherited = ["columns", "chat", "system", "max_length", "overlong", "dtype", "seed"]
    options: dict[str, Any] = {"model": str(path.resolve())}
    if "data" not in given:
        own = arguments["data"].partition("@")[0] + "@validation" if sources.is_built_in(arguments["data"]) else None
        data: str = arguments["eval_data"] or own or "none"
        require(data != "none", f"The run {path} has no --eval-data. Give --data.")
        if not (data.startswith("tfds:") or sources.is_built_in(data)):
            data = str(Path(record["directory"]) / Path(data).expanduser())
        elif "@" not in data:
            data += "@validation"
        options["data"] = data
        inherited.append("eval_size")
    if arguments["method"] != "sft":
        inherited += ["max_new_tokens", "min_new_tokens"]
    if arguments["method"] != "sft" and "reward" not in given:
        require(arguments.get("reward"), f"The run {path} recorded no reward. Give --reward.")
        options["reward"] = [_recorded_reward(part, record) for part in arguments["reward"].split(",")]
        is_plain = {name: not re.fullmatch("<.+>", str(value)) for name, value in arguments.items()}
        inherited += [name for name in arguments if name.startswith("reward.") and is_plain[name]]
    return options | {name: arguments[name] for name in inherited if name in arguments}


def _recorded_reward(spec: str, record: Mapping[str, Any]) -> tuple[float, str | Function]:
    weight, name = split_weight(spec)
    if ":" not in name:
        return weight, name
    if ".py:" in name:
        return weight, str(Path(record["directory"]) / Path(name).expanduser())
    # It was passed as an object. Importing its module could run the user's whole training script again.
    function = find_imported(name)
    require(
        callable(function), f"The run's reward, {name}, was a Python object that is not defined here. Give --reward."
    )
    return weight, function
