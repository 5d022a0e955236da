"""Learning from pairs: a policy by DPO (arXiv 2305.18290) and its relatives, or a Bradley-Terry reward model."""

from collections.abc import Sequence

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, Task, Term, data, inputs_needed, losses
from jaxpo.errors import require
from jaxpo.methods import (
    held_out_pairs,
    minimize,
    offline,
    paired,
    previews,
    reference_digest,
    with_cached_ref_logp,
    with_eval_reward,
)
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function, name_of


def dpo(
    *,
    loss: Function = losses.dpo,
    reference_cache: str | None = None,
    reward: RewardSpec | None = None,
    max_new_tokens: int = Sampling.max_new_tokens,
) -> Method:
    """Prefer each pair's chosen response to its rejected one: DPO, or by --loss IPO, hinge, SimPO or ORPO.

    Args:
        loss: The loss of each pair.
        reference_cache: The folder for the starting model's log-probabilities, or none. By default ~/.cache/jaxpo.
        reward: Score greedy answers to the held-out prompts with this. It is logged and never trained on.
        max_new_tokens: The most tokens in those answers.
    """
    terms = [Term("preference", loss)]
    has_reference = "ref_logp" in inputs_needed(terms)
    unused = f"--reference-cache is given, but the loss {name_of(loss)} uses no reference model."
    require(has_reference or reference_cache is None, unused)

    def init(ctx: Context) -> str | None:
        return reference_digest(ctx) if has_reference else None

    def with_reference(digest: str | None, batch: Batch, ctx: Context) -> Batch:
        if digest is None:
            return batch
        return with_cached_ref_logp(batch, digest, ctx, reference_cache)

    def prepare(digest: str | None, tasks: Sequence[Task], ctx: Context) -> tuple[str | None, tuple, Metrics]:
        episodes, batch = paired(tasks, ctx)
        return digest, (episodes, with_reference(digest, batch, ctx)), {}

    def evaluate(digest: str | None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        metrics = held_out_pairs(terms, tasks, ctx, lambda batch: with_reference(digest, batch, ctx))
        return previews(tasks, ctx), metrics

    method = offline(Slot(init, prepare), minimize(*terms, paired=True), evaluate, data.pair_rows())
    return with_eval_reward(method, reward, max_new_tokens)


def reward_model(*, loss: Function = losses.bradley_terry) -> Method:
    """Train a head, and the model under it, to score chosen responses above rejected ones. The run is a --reward.

    Args:
        loss: The loss of each pair, from chosen_score and rejected_score.
    """
    terms = [Term("preference", loss)]

    def evaluate(state: None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        return [], held_out_pairs(terms, tasks, ctx)

    return offline(paired, minimize(*terms, paired=True), evaluate, data.pair_rows(), head="reward")
