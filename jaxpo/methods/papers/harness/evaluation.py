"""The engineer on held-out tasks: one patch for each task type, written from a packet of training tasks."""

from collections.abc import Mapping, Sequence

from jaxpo import Context, Episode, Metrics, Task, data
from jaxpo.errors import require
from jaxpo.metrics import SOLVED, mean_and_error, summarise

from . import search
from .language import EFFECTS, NEVER, Patch, PatchError, parse, parsed
from .packets import Packet
from .reruns import Agent, Case, gain, trace_of


def controls(written: Mapping[str, Patch], packets: Sequence[Packet], ctx: Context) -> dict[str, Mapping[str, Patch]]:
    """Patches to set against the engineer's, by task type."""
    rng, drawn = ctx.rng(), {}
    for packet in packets:
        _, *texts = search.candidates(packet, {}, search.MOST_RULES, rng)
        drawn[packet.task_type] = parsed("\n".join(texts[: rng.integers(search.MOST_RULES) + 1])) or ()
    found: dict[str, Mapping[str, Patch]] = {"random": drawn}
    if len(written) > 1:
        order = [list(written)[index] for index in rng.permutation(len(written))]
        found["shuffled"] = {kind: written[order[at - 1]] for at, kind in enumerate(order)}
    for hook in EFFECTS:  # its rules stay, because others may read the names that they set
        found[f"no_{hook}"] = {
            kind: tuple(rule._replace(condition=NEVER) if rule.hook == hook else rule for rule in patch)
            for kind, patch in written.items()
        }
    return found


def compare(
    tasks: Sequence[Task], written: Mapping[str, Patch], others: Mapping[str, Mapping[str, Patch]], agent: Agent
) -> tuple[list[Episode], Metrics]:
    """The agent's episodes under the patches. Every difference is paired by task."""
    defaults = [episode for episode in agent.play([((), task) for task in tasks]) if episode.reward is not None]
    require(defaults, "The agent got no reward on any held-out task.")
    cases = [Case(episode.task, trace_of(episode)) for episode in defaults]
    trials = [(by_type.get(data.task_type(c.task), ()), c) for by_type in (written, *others.values()) for c in cases]
    reruns, lowest = agent.rerun(trials), [min(cases, key=lambda case: case.trace.reward or 0.0)]
    gains = [gain(case, rerun, lowest) for (_, case), rerun in zip(trials, reruns, strict=True)]
    episodes = [rerun or default for rerun, default in zip(reruns, defaults, strict=False)]
    # Not the episodes' own rewards, which would leave out those in which a patch broke the environment.
    rewards = [(case.trace.reward or 0.0) + gained for case, gained in zip(cases, gains, strict=False)]
    failed = len(tasks) - len(cases)  # without any patch; they count as the worst
    unpatched = [case.trace.reward or 0.0 for case in cases]
    rewards, unpatched = ([*own, *[min(0.0, *own)] * failed] for own in (rewards, unpatched))
    metrics = summarise(episodes) | mean_and_error("reward", rewards)
    metrics |= mean_and_error("gain", gains[: len(cases)], may_be_rate=False)
    metrics |= mean_and_error("solved", [reward >= SOLVED for reward in rewards])
    metrics |= mean_and_error("default_reward", unpatched, may_be_rate=False)
    metrics["unscored"] += failed
    for number, name in enumerate(others, 1):
        theirs = gains[number * len(cases) : (number + 1) * len(cases)]
        metrics |= mean_and_error(f"gain_{name}", theirs, may_be_rate=False)
        differences = [ours - other for ours, other in zip(gains, theirs, strict=False)]
        metrics |= mean_and_error(f"over_{name}", differences, may_be_rate=False)
    return episodes, metrics


def refusal(text: str) -> str:
    try:
        parse(text)
    except PatchError as error:
        return str(error)
    return ""


def shape_of(patches: Sequence[Patch | None]) -> Metrics:
    """What shows a collapse."""
    return {
        "invalid_patches": patches.count(None) / len(patches),
        "empty_patches": patches.count(()) / len(patches),
        "rules": sum(len(patch or ()) for patch in patches) / len(patches),
    }
