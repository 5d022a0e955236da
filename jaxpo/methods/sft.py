"""Supervised fine-tuning."""

from collections.abc import Sequence

from jaxpo import losses, reductions
from jaxpo.data import encoding
from jaxpo.data.sources import Task
from jaxpo.methods.offline import demonstrations, offline, previews, watched
from jaxpo.methods.slots import as_slot
from jaxpo.methods.update import minimize, with_ref_logp
from jaxpo.rewards.scoring import RewardSpec
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.training import language
from jaxpo.training.batch import Batch, to_batch
from jaxpo.training.context import Context
from jaxpo.training.method import Method, Metrics
from jaxpo.training.objective import Term
from jaxpo.usercode import Function


def sft(
    *,
    loss: Function = losses.sft,
    reduction: Function = reductions.token_mean,
    reward: RewardSpec | None = None,
    max_new_tokens: int = Sampling.max_new_tokens,
) -> Method:
    """Imitate each completion and its stop token; in a conversation, every assistant message.

    Args:
        loss: The loss of each token.
        reduction: How the loss is averaged over tokens.
        reward: Score greedy answers to the held-out prompts with this. It is logged and never trained on.
        max_new_tokens: The most tokens in those answers.
    """
    terms = [Term("sft", loss, reduction=reduction)]

    def prepare(tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Batch]:
        episodes = demonstrations(tasks, ctx)
        return episodes, to_batch(episodes)

    def evaluate(state: None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        return previews(tasks, ctx), {"loss": held_out_loss(terms, tasks, ctx)}

    method = offline(as_slot(prepare), minimize(*terms), evaluate, encoding.demonstrations())
    return watched(method, reward, max_new_tokens)


def held_out_loss(terms: Sequence[Term], tasks: Sequence[Task], ctx: Context, ref: Context | None = None) -> float:
    """The loss of all the rows as one batch, so that the reduction means what it does in training."""
    batch = with_ref_logp(to_batch(demonstrations(tasks, ctx)), terms, ref or ctx)
    return language.evaluate_loss(ctx.models["policy"], batch, terms, ctx.step, ctx.resources.training.micro_batch_size)
