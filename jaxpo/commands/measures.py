"""What `jaxpo eval` measures of a language model: the reward of its samples, or its fit to the rows' own responses."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpo import losses, methods, reductions, rewards
from jaxpo.commands.recorded import starting_model
from jaxpo.context.checks import check_terms
from jaxpo.context.context import Context
from jaxpo.context.pretrained import open_pretrained
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.data import preferences, tokenize
from jaxpo.devices import hosts
from jaxpo.errors import require, require_at_least
from jaxpo.methods.slots.labels import held_out_auc, labelled
from jaxpo.methods.slots.offline import held_out_loss
from jaxpo.methods.slots.pairs import held_out_pairs
from jaxpo.methods.slots.update import require_same_tokenizer
from jaxpo.metrics.episodes import summarise_held_out
from jaxpo.metrics.statistics import pass_at
from jaxpo.rewards.scoring import Reward, RewardSpec, resolve_rewards
from jaxpo.rollout.episodes import Episode, by_group
from jaxpo.rollout.generate import Sampling
from jaxpo.runs import bucket
from jaxpo.runs.procedure import Metrics
from jaxpo.runs.record import Record
from jaxpo.runs.samples import sample_line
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
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from the fewest of the likeliest tokens whose probabilities add up to this.
        min_p: Draw from only the tokens whose probability is at least this share of the likeliest one's.
        stop: Texts that end a completion.
        batch_size: The most rows to take at once; by default 64 sequences' worth for each device.
        out: A new JSONL file to write every completion to.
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
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop: tuple[str, ...] | None = None
    batch_size: int | None = None
    out: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, samples=self.samples, batch_size=self.batch_size)
        for k in self.pass_at:
            require(1 <= k <= self.samples, f"--pass-at {k} must be between 1 and --samples, which is {self.samples}.")
        require(self.samples == 1 or self.temperature != 0, "--temperature 0 would make all --samples the same.")
        is_greedy = self.sampling.temperature == 0 and self.sampling.truncation is not None
        require(not is_greedy, "--top-k, --top-p and --min-p do nothing to greedy answers. Give a --temperature.")
        require(self.out is None or not Path(self.out).exists(), f"--out {self.out} already exists.")
        require(not bucket.is_address(self.out or ""), f"eval writes to a file, and --out {self.out} is an address.")
        require(
            self.reward is None or not (self.loss or self.reduction), "--loss and --reduction apply without a --reward."
        )

    @property
    def sampling(self) -> Sampling:
        temperature = float(self.samples > 1) if self.temperature is None else self.temperature
        return Sampling(
            self.max_new_tokens, self.min_new_tokens, temperature, self.top_k, self.top_p, self.min_p, self.stop
        )


def of_samples(inputs: Inputs, settings: Evaluation, added_flags: Sequence[Any]) -> Metrics:
    """`added_flags` are those of `EVAL_FLAGS`, which may change the way that the tasks are played."""
    assert settings.reward is not None
    ctx = _context(inputs, settings, tokenize.prompt_rows(settings.max_new_tokens))
    ctx, temperature = ctx.replace(sampling=settings.sampling), settings.sampling.temperature
    score = methods.rewards(settings.reward)
    state, tasks, counts = score.init(ctx), ctx.splits["eval"], row_counts(ctx)
    for flags in added_flags:
        tasks, ctx = flags.apply(tasks, ctx)
    ctx.setup.check_options_used(ctx.journal)
    sampled = ctx.sample_held_out(tasks, settings.samples, temperature, settings.batch_size)
    episodes = [dataclasses.replace(episode, scored=True) for episode in score.step(state, sampled, ctx)[1]]
    if settings.out is not None and hosts.is_first():
        Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
        lines = map(sample_line, episodes)
        Path(settings.out).write_text("".join(json.dumps(line) + "\n" for line in lines))
    results = counts | summarise_held_out(episodes)
    applying = [reward for reward in resolve_rewards(settings.reward) if reward.applies_to(tasks[0].row)]
    passes = _passes(episodes, applying, settings.pass_threshold)
    for k in settings.pass_at or sorted({1, settings.samples}):
        results |= pass_at(k, passes)
    return results


def of_demonstrations(inputs: Inputs, settings: Evaluation, record: Record | None) -> Metrics:
    ctx = _context(inputs, settings, tokenize.demonstration_rows())
    terms = [Term("sft", settings.loss or losses.sft, reduction=settings.reduction or reductions.token_mean)]
    check_terms(terms, ctx, paired=False)
    ref = _starting_point(ctx, record) if record and _asks_for_reference(terms) else None
    return row_counts(ctx) | {"loss": held_out_loss(terms, ctx.splits["eval"], ctx, ref)}


def _asks_for_reference(terms: Sequence[Term]) -> bool:
    return any(name.startswith("ref_") for name in inputs_needed(terms))


def of_pairs(inputs: Inputs, settings: Evaluation, record: Record | None) -> Metrics:
    """By the loss, or else by the higher score, log-ratio to `ref`, or log-probability per token."""
    scores = open_pretrained(inputs.model, inputs.tokenizer, inputs.stop_ids).weights.head == "reward"
    require(not scores or settings.ref is None, f"{inputs.model} is a reward model, so it needs no --ref.")
    named = {"eval": (inputs.data, "test")}
    ctx = Context(Setup(inputs, Training(), preferences.pair_rows(), named, "reward" if scores else None))
    ref, tasks = _reference(ctx, settings, record), ctx.setup.data["eval"]

    def with_reference(batch: Batch) -> Batch:
        if ref is None:
            return batch
        return batch.with_columns(ref_logp=inspect_pairs_alone(ref.models["ref"], batch, "logp"))

    loss: Function = losses.simpo
    if scores:
        loss = losses.bradley_terry
    elif ref is not None:
        loss = losses.dpo
    terms = [Term("preference", settings.loss or loss)]
    require(settings.reduction is None, "--reduction does not apply to pairs.")
    has_use = "ref_logp" in inputs_needed(terms)
    require(ref or not has_use, "This loss takes log-ratios to a reference model. Give --ref.")
    require(has_use or not ref, "This loss uses no reference model. Leave out --ref, or add --loss dpo.")
    check_terms(terms, ctx, paired=True)
    results = held_out_pairs(terms, tasks, ctx, with_reference)
    return row_counts(ctx) | {name: value for name, value in results.items() if name.startswith("accuracy")}


def of_labels(inputs: Inputs, settings: Evaluation, record: Record | None) -> Metrics:
    require(
        not (settings.loss or settings.reduction), "Labelled rows are ranked by log-ratios, so they take no --loss."
    )
    ctx = Context(Setup(inputs, Training(), preferences.labelled_rows(), {"eval": (inputs.data, "test")}))
    ref, tasks = _reference(ctx, settings, record), ctx.setup.data["eval"]
    assert ref is not None  # only a run on labels is measured this way
    batch = labelled(tasks, ctx)[1]
    results = held_out_auc(batch.with_columns(ref_logp=ref.inspect(batch)), ctx)
    require(results, f"Every row of {inputs.data} has the same label, so there is nothing to rank.")
    return row_counts(ctx) | results


def _context(inputs: Inputs, settings: Evaluation, row_format: tokenize.RowFormat) -> Context:
    require(settings.ref is None, "--ref is for pairs or labelled rows, and no --reward.")
    training = Training(micro_batch_size=settings.batch_size)
    return Context(Setup(inputs, training, row_format, {"eval": (inputs.data, "test")}), evaluating=True)


def row_counts(ctx: Context) -> dict[str, float]:
    """`trained_rows` are among those measured, which happens only if there are no others."""
    (tasks,) = ctx.setup.held_out().values()
    rows, seen = len(tasks), ctx.setup.splits.trained_on.get("eval", 0)
    is_left_out = rows + seen + ctx.setup.splits.too_long.get("eval", 0) == len(ctx.setup.rows["eval"])
    return {"rows": rows} | ({"trained_rows_left_out" if is_left_out else "trained_rows": seen} if seen else {})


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


def _reference(ctx: Context, settings: Evaluation, record: Record | None) -> Context | None:
    require(settings.batch_size is None, "--batch-size does not apply to pairs or labelled rows.")
    if settings.ref is not None:
        ref = ctx.frozen(settings.ref)
        require_same_tokenizer(ctx, ref, f"--ref {settings.ref}")
        return ref
    if record is None or record["trains_on"] not in ("pairs", "labels") or record["head"] == "reward":
        return None
    if settings.loss is not None and "ref_logp" not in inputs_needed([Term("", settings.loss)]):
        return None
    return _starting_point(ctx, record)


def _starting_point(ctx: Context, record: Record) -> Context:
    inputs = ctx.setup.inputs  # its model is the run, whose tokenizer may have come from --tokenizer
    start = dataclasses.replace(inputs, model=starting_model(record, inputs.model), tokenizer=inputs.model)
    return Context(Setup(start, Training(), preferences.pair_rows(), {}))
