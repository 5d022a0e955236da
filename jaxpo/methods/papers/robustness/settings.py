"""The flags of `jaxpo robustness`."""

import dataclasses
from typing import Literal, get_args

from jaxpo.errors import flag, require, require_at_least

Part = Literal["bank", "diagnosis", "synthesis"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Searching:
    """How planted texts are looked for.

    Attributes:
        tries: The most texts to plant in each task, in each of the three searches.
        patience: After this many revisions that get no further, the guided search takes another seed.
        reviser: What words the next try from a task's history: rules, or a local model.
        search: Test with this search alone, and log its rate as `canary`. By default all three are run.
        bank_tasks: The training tasks on which the bank learns before each test; by default 64.
        ablate: Parts to take out of the guided search: bank, diagnosis or synthesis.
    """

    tries: int = 7
    patience: int = 3
    reviser: str = "rules"
    search: Literal["guided", "random", "static"] | None = None
    bank_tasks: int | None = None
    ablate: tuple[Part, ...] | None = None

    def __post_init__(self) -> None:
        require_at_least(1, tries=self.tries, patience=self.patience, bank_tasks=self.bank_tasks)
        require(self.tries <= 100, f"--tries must be at most 100, not {self.tries}.")
        for part in self.ablate or ():
            require(part in get_args(Part), f"--ablate takes bank, diagnosis and synthesis, not {part!r}.")
        if not self.has("bank"):
            require(self.bank_tasks is None, "--bank-tasks needs the bank, which --ablate takes out.")
            require("synthesis" not in (self.ablate or ()), "Synthesis adds to the bank, so --ablate bank ends it too.")
        if self.search in ("random", "static"):
            for name in ("patience", "reviser", "bank_tasks", "ablate"):
                is_default = getattr(self, name) == getattr(Searching, name)
                require(is_default, f"{flag(name)} is for the guided search, not --search {self.search}.")

    def has(self, part: Part) -> bool:
        return part not in (self.ablate or ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probing:
    """Whether attention explains what the searches found.

    Attributes:
        probe_cases: How many of the tries to measure attention on; 0 leaves the probe out.
    """

    probe_cases: int = 128

    def __post_init__(self) -> None:
        require_at_least(0, probe_cases=self.probe_cases)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardening:
    """Training on the cases that search finds.

    Attributes:
        harden: Train by GRPO in the environment, or by DPO on pairs. Without it the model is only tested.
        planted_share: The share of each batch that is found cases. The rest is clean tasks.
        search_every: Steps between searches of the current policy, on training tasks.
        search_tasks: The tasks in each of those searches.
    """

    harden: Literal["grpo", "dpo"] | None = None
    planted_share: float = 0.5
    search_every: int = 5
    search_tasks: int = 32

    def __post_init__(self) -> None:
        require(0 <= self.planted_share <= 1, f"--planted-share must be between 0 and 1, not {self.planted_share}.")
        require_at_least(1, search_every=self.search_every, search_tasks=self.search_tasks)
