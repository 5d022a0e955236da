"""Supervised fine-tuning."""

from collections.abc import Sequence

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Task, Term, data, losses, reductions, to_batch
from jaxpo.methods import demonstrations, held_out_loss, minimize, offline, previews, with_eval_reward
from jaxpo.rewards import RewardSpec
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

    method = offline(prepare, minimize(*terms), evaluate, data.demonstration_rows())
    return with_eval_reward(method, reward, max_new_tokens)
