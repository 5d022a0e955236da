"""The flags of `jaxpo train harness`."""

import dataclasses

from jaxpo.errors import flag, require, require_at_least


@dataclasses.dataclass(frozen=True, kw_only=True)
class Engineering:
    """The settings that only this method has.

    Attributes:
        agent: The model that plays the tasks, while --model is the engineer. By default another copy of --model.
        action_tokens: The most tokens in one of the agent's actions. --max-new-tokens is for a patch.
        agent_temperature: The temperature at which it plays; 0 is greedy. A rerun has its baseline's random numbers.
        packet_size: Tasks of one task_type in a packet. --batch-size counts packets.
        packet_tokens: The most of a packet that the engineer reads.
        cold_start: For this many steps, the engineer imitates proposed patches that did no harm.
        candidates: Patches that are proposed for each packet.
        hill_climb: Imitate only the best patch, and propose changes to it. That climbs the reward before GRPO does.
        cold_start_updates: Optimizer steps in each of those steps.
        cold_start_lr: Their learning rate; by default --lr.
        agent_steps: Co-evolve: after each round, the agent is fine-tuned on its successes for this many steps.
        round_steps: The engineer's GRPO steps in a round.
        agent_lr: The agent's learning rate; by default --lr.
        controls: Also evaluate random patches, patches from another type's packet, and each hook's removal.
    """

    agent: str | None = None
    action_tokens: int = 64
    agent_temperature: float = 0.0
    packet_size: int = 10
    packet_tokens: int = 1024
    cold_start: int = 20
    candidates: int = 16
    hill_climb: bool | None = None
    cold_start_updates: int = 4
    cold_start_lr: float | None = None
    agent_steps: int = 0
    round_steps: int = 20
    agent_lr: float | None = None
    controls: bool = False

    def __post_init__(self) -> None:
        counts = ("action_tokens", "packet_size", "packet_tokens", "candidates", "cold_start_updates", "round_steps")
        others = ("agent_temperature", "cold_start", "cold_start_lr", "agent_steps", "agent_lr")
        for least, names in ((1, counts), (0, others)):
            require_at_least(least, **{name: getattr(self, name) for name in names})
        needs = dict.fromkeys(("candidates", "hill_climb", "cold_start_updates", "cold_start_lr"), "cold_start")
        for name, needed in (needs | dict.fromkeys(("round_steps", "agent_lr"), "agent_steps")).items():
            is_used = getattr(self, needed) or getattr(self, name) == getattr(Engineering, name)
            require(is_used, f"{flag(name)} needs {flag(needed)} above 0.")

    def trains_agent(self, step: int) -> bool:
        since = step - self.cold_start - 1
        return since >= 0 and since % (self.round_steps + self.agent_steps) >= self.round_steps
