"""`jaxpo eval`: measure a model, or a run's newest weights, on held-out rows."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpo import losses, methods, reductions, rewards
from jaxpo.commands import trust
from jaxpo.commands.options import Option, options_of, resolve
from jaxpo.commands.recorded import (
    Record,
    loss_of_run,
    named_function,
    options_of_run,
    require_trusted,
    starting_model,
    trains_on,
)
from jaxpo.context.checks import check_terms
from jaxpo.context.context import Context
from jaxpo.context.pretrained import open_origin
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.control import simulators
from jaxpo.control.evaluation import PolicyEvaluation, success_rate
from jaxpo.control.settings import ControlInputs
from jaxpo.data import preferences, rows, sources, tokenize
from jaxpo.data.sources import Task
from jaxpo.devices import hosts
from jaxpo.errors import flag, require, require_at_least
from jaxpo.identity.parts import identify
from jaxpo.methods.baselines.kto import held_out_auc, labelled_batch
from jaxpo.methods.papers.harness.reruns import under_file
from jaxpo.methods.slots.offline import held_out_loss
from jaxpo.methods.slots.pairs import held_out_pairs
from jaxpo.methods.slots.update import require_same_tokenizer
from jaxpo.metrics.episodes import summarise_held_out
from jaxpo.metrics.statistics import pass_at
from jaxpo.rewards.scoring import Reward, RewardSpec, resolve_rewards
from jaxpo.rollout.episodes import Episode, by_group
from jaxpo.rollout.generate import Sampling
from jaxpo.runs import bucket, folder
from jaxpo.runs.logs import sample_line
from jaxpo.training.batch import Batch
from jaxpo.training.forward import inspect_pairs_alone
from jaxpo.training.objective import Term
from jaxpo.training.pairs import inputs_needed
from jaxpo.usercode import Function, unwrap

_CORRECTNESS = (rewards.exact_match, rewards.final_number, rewards.math_verify, rewards.env)

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What to measure.

    Attributes:
        reward: What to score completions with. Without one, the rows' own completions or pairs are measured.
        loss: Without a reward, what to measure the rows by. A run that trained on them gives its own.
        reduction: How that loss is averaged over tokens.
        ref: For pairs or labelled rows, the model to take log-ratios to. A run that trained on them gives its own.
        samples: Completions for each prompt.
        pass_at: The k of each pass@k, as in 1,4. By default 1 and --samples.
        pass_threshold: Pass a completion whose whole reward reaches this. By default, one that is right.
        temperature: By default 0, which is greedy, for one sample, and 1 for more.
        max_new_tokens: The most tokens in a completion, its stop token included.
        min_new_tokens: Stop tokens are banned until a completion has this many.
        batch_size: The most rows to take at once; by default 64 sequences' worth for each device.
        out: A new JSONL file to write every completion to.
        patch: A patch file for the harness around --env, or none. A harness run gives its own.
    """

    reward: RewardSpec | None = None
    loss: Function | None = None
    reduction: Function | None = None
    ref: str | None = None
    samples: int = 1
    pass_at: tuple[int, ...] = ()
    pass_threshold: float | None = None
    temperature: float | None = None
    max_new_tokens: int = Sampling.max_new_tokens
    min_new_tokens: int = Sampling.min_new_tokens
    batch_size: int | None = None
    out: str | None = None
    patch: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, samples=self.samples, batch_size=self.batch_size)
        for k in self.pass_at:
            require(1 <= k <= self.samples, f"--pass-at {k} must be between 1 and --samples, which is {self.samples}.")
        require(self.samples == 1 or self.temperature != 0, "--temperature 0 would make all --samples the same.")
        require(self.out is None or not Path(self.out).exists(), f"--out {self.out} already exists.")
        require(not bucket.is_address(self.out or ""), f"eval writes to a file, and --out {self.out} is an address.")
        require(
            self.reward is None or not (self.loss or self.reduction), "--loss and --reduction apply without a --reward."
        )
        if self.reward is None:
            for field in dataclasses.fields(self):
                require(
                    field.name in ("batch_size", "ref", "loss", "reduction")
                    or getattr(self, field.name) == field.default,
                    f"{flag(field.name)} needs a --reward.",
                )


def evaluate(run: str | os.PathLike[str] | None = None, /, **options: Any) -> dict[str, float]:
    """Mean reward and pass@k with their standard errors, or without a reward, pair accuracy or the loss.

    Given a run, the model, the held-out data, the reward and the lengths are the run's unless they are set.
    """
    run = None if run is None else folder.locate(run)
    record = None if run is None else folder.read_record(run)
    if run is not None:
        require("model" not in options, "Give a run or --model, not both.")
        if folder.holds_policy(run):
            return _success_of_policy(run, options)
        options = options_of_run(run, options) | options
    if options.get("env") is not None:
        options = {"reward": "env"} | options
    resolved = resolve(options_of(Inputs, Evaluation), options, "eval")
    inputs, settings = resolved.call(Inputs), resolved.call(Evaluation)
    if settings.reward is None:
        for name in ("decode_slots", "reward_threads"):
            require(getattr(inputs, name) == getattr(Inputs, name), f"{flag(name)} needs a --reward.")
    measure = _preference_measure(inputs, record) if settings.reward is None else None
    is_as_trained = trains_on(record) == {None: "demonstrations", _pair_accuracy: "pairs"}.get(measure, "")
    if record and is_as_trained and not (settings.reward or settings.loss or settings.ref):
        resolved = resolve(options_of(Inputs, Evaluation), loss_of_run(record) | options, "eval")
        settings = resolved.call(Evaluation)
    trust.remember(resolved.arguments)
    with identify(resolved.values).running():
        return (measure or _reward_or_loss)(inputs, settings, record)


def _counts(ctx: Context) -> dict[str, float]:
    """`trained_rows` are among those measured, which happens only if there are no others."""
    rows, seen = len(ctx.setup.data["eval"]), ctx.setup.splits.trained_on.get("eval", 0)
    is_left_out = rows + seen + ctx.setup.splits.too_long.get("eval", 0) == len(ctx.setup.rows["eval"])
    return {"rows": rows} | ({"trained_rows_left_out" if is_left_out else "trained_rows": seen} if seen else {})


def _reward_or_loss(inputs: Inputs, settings: Evaluation, record: Record | None) -> dict[str, float]:
    require(settings.ref is None, "--ref is for pairs or labelled rows, and no --reward.")
    row_format = (
        tokenize.demonstration_rows() if settings.reward is None else tokenize.prompt_rows(settings.max_new_tokens)
    )
    ctx = Context(
        Setup(inputs, Training(micro_batch_size=settings.batch_size), row_format, {"eval": (inputs.data, "test")}),
        evaluating=True,
    )
    tasks: Sequence[Task]
    if settings.reward is None:
        terms = [Term("sft", settings.loss or losses.sft, reduction=settings.reduction or reductions.token_mean)]
        check_terms(terms, ctx, paired=False)
        ref = _starting_point(ctx, record) if record and "ref_logp" in inputs_needed(terms) else None
        return _counts(ctx) | {"loss": held_out_loss(terms, ctx.setup.data["eval"], ctx, ref)}

    temperature = float(settings.samples > 1) if settings.temperature is None else settings.temperature
    ctx = ctx.replace(sampling=Sampling(settings.max_new_tokens, settings.min_new_tokens, temperature))
    score = methods.rewards(settings.reward)
    state, tasks = score.init(ctx), ctx.setup.data["eval"]
    counts = _counts(ctx)
    if settings.patch not in (None, "none"):
        tasks, ctx = under_file(Path(str(settings.patch)).expanduser(), tasks, ctx)
    ctx.setup.check_options_used()
    _, episodes, _ = score.step(
        state, ctx.sample_held_out(tasks, settings.samples, temperature, settings.batch_size), ctx
    )
    episodes = [dataclasses.replace(episode, scored=True) for episode in episodes]
    if settings.out is not None and hosts.is_first():
        Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
        lines = map(sample_line, episodes)
        Path(settings.out).write_text("".join(json.dumps(line) + "\n" for line in lines))
    results = counts | summarise_held_out(episodes)
    passes = _passes(episodes, resolve_rewards(settings.reward), settings.pass_threshold)
    for k in settings.pass_at or sorted({1, settings.samples}):
        results |= pass_at(k, passes)
    return results


def _passes(episodes: Sequence[Episode], given: Sequence[Reward], threshold: float | None) -> list[list[bool]]:
    """Whether each sample of each task passes. An unscored one does not."""
    groups = by_group(episodes).values()
    if threshold is not None:
        return [[e.reward is not None and e.reward >= threshold for e in group] for group in groups]
    kinds = {reward.name: unwrap(reward.function)[0] for reward in given}
    of_form = {name for name, kind in kinds.items() if kind in (rewards.format, rewards.brevity)}
    of_form |= {reward.name for reward in given if reward.weight <= 0}  # a penalty
    logged = {name for episode in episodes for name in episode.rewards}
    parts = kinds.keys() if kinds.keys() - of_form <= logged else logged  # a dict's numbers go by their keys
    names = {name for name, kind in kinds.items() if kind in _CORRECTNESS} or parts - of_form or of_form
    values = {episode.rewards[name] for episode in episodes for name in names if name in episode.rewards}
    if len(names) > 1 and not values <= {0, 1}:
        about = "There is no pass@k, since any of %s may be what tells a right answer. Give that --reward alone."
        logger.warning(about, ", ".join(sorted(names)))
        return []

    def passes(episode: Episode) -> bool:
        judged = [episode.rewards[name] >= 1 for name in names if name in episode.rewards]
        return episode.reward is not None and bool(judged) and all(judged)

    return [list(map(passes, group)) for group in groups]


def policy_options() -> dict[str, Option]:
    fixed = ("model", "demonstrations", "history", "chunk", "observation_keys")
    return {name: option for name, option in options_of(ControlInputs, PolicyEvaluation).items() if name not in fixed}


def _success_of_policy(run: Path, given: Mapping[str, Any]) -> dict[str, float]:
    record, known = folder.read_record(run), policy_options()
    options = {k: v for k, v in record["arguments"].items() if k.partition(".")[0] in known and k != "mesh"}
    options["horizon"] = record["horizon"]
    if not simulators.has_expert(options["data"]):
        options["data"] = str(Path(record["directory"]) / Path(options["data"]).expanduser())
    if "env" in given:
        options = {name: value for name, value in options.items() if not name.startswith("env.")}
    elif options["env"] not in (None, record["environment"]):  # a function
        options["env"] = named_function("env", options["env"], record)
    elif ":" in str(options["env"]):  # Gymnasium imports the module before the colon
        require_trusted("env", options["env"])
    resolved = resolve(known, options | dict(given), "eval RUN")
    trust.remember(resolved.arguments)
    values = resolved.values
    settings = PolicyEvaluation(episodes=values.pop("episodes"), split=values.pop("split"))
    return success_rate(ControlInputs(model=str(run.resolve()), **values), settings)


def _preference_measure(inputs: Inputs, record: Record | None) -> Function | None:
    """How to measure these rows, unless they are to be imitated."""
    names = {*next(sources.stream(inputs.data, "test")).row, *rows.parse_columns(inputs.columns)}
    if trains_on(record) == "demonstrations" and names & {"completion", "messages"}:
        return None
    if names & set(preferences.SIDES):
        return _pair_accuracy
    return _label_auc if "label" in names and trains_on(record) == "labels" else None


def _reference(ctx: Context, settings: Evaluation, record: Record | None) -> Context | None:
    require(settings.batch_size is None, "--batch-size does not apply to pairs or labelled rows.")
    if settings.ref is not None:
        ref = ctx.frozen(settings.ref)
        require_same_tokenizer(ctx, ref, f"--ref {settings.ref}")
        return ref
    if record is None or trains_on(record) not in ("pairs", "labels") or record["head"] == "reward":
        return None
    if settings.loss is not None and "ref_logp" not in inputs_needed([Term("", settings.loss)]):
        return None
    return _starting_point(ctx, record)


def _starting_point(ctx: Context, record: Record) -> Context:
    inputs = ctx.setup.inputs  # its model is the run, whose tokenizer may have come from --tokenizer
    start = dataclasses.replace(inputs, model=starting_model(record, inputs.model), tokenizer=inputs.model)
    return Context(Setup(start, Training(), preferences.pair_rows(), {}))


def _pair_accuracy(inputs: Inputs, settings: Evaluation, record: Record | None) -> dict[str, float]:
    """By the loss, or else by the higher score, log-ratio to `ref`, or log-probability per token."""
    scores = open_origin(inputs.model, inputs.tokenizer, inputs.stop_ids).weights.head == "reward"
    require(not scores or settings.ref is None, f"{inputs.model} is a reward model, so it needs no --ref.")
    named = {"eval": (inputs.data, "test")}
    ctx = Context(Setup(inputs, Training(), preferences.pair_rows(), named, "reward" if scores else None))
    ref, tasks = _reference(ctx, settings, record), ctx.setup.data["eval"]

    def with_reference(batch: Batch) -> Batch:
        return batch.with_columns(ref_logp=inspect_pairs_alone(ref.models["ref"], batch, "logp")) if ref else batch

    loss = losses.bradley_terry if scores else losses.dpo if ref else losses.simpo
    terms = [Term("preference", settings.loss or loss)]
    require(settings.reduction is None, "--reduction does not apply to pairs.")
    has_use = "ref_logp" in inputs_needed(terms)
    require(ref or not has_use, "This loss takes log-ratios to a reference model. Give --ref.")
    require(has_use or not ref, "This loss uses no reference model. Leave out --ref, or add --loss dpo.")
    check_terms(terms, ctx, paired=True)
    results = held_out_pairs(terms, tasks, ctx, with_reference)
    return _counts(ctx) | {name: value for name, value in results.items() if name.startswith("accuracy")}


def _label_auc(inputs: Inputs, settings: Evaluation, record: Record | None) -> dict[str, float]:
    require(
        not (settings.loss or settings.reduction), "Labelled rows are ranked by log-ratios, so they take no --loss."
    )
    ctx = Context(Setup(inputs, Training(), preferences.labelled_rows(), {"eval": (inputs.data, "test")}))
    ref, tasks = _reference(ctx, settings, record), ctx.setup.data["eval"]
    assert ref is not None  # only a run on labels is measured this way
    batch = labelled_batch(tasks, ctx)[1]
    results = held_out_auc(batch.with_columns(ref_logp=ref.inspect(batch)), ctx)
    require(results, f"Every row of {inputs.data} has the same label, so there is nothing to rank.")
    return _counts(ctx) | results
