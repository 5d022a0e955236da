"""A run of a `Method` object is named by the closures that it is made of, so a change to one strands stored runs."""

from pathlib import Path

import pytest

from jaxpo import losses, methods
from jaxpo.usercode import settings_digest

RUBRIC = str(Path(__file__).parent.parent / "rubric.toml")
REWARD = {"reward": "final_number"}
# As release 0.1 (commit 090badc) named them.
NAMES = {
    "28f896f9": lambda: methods.grpo(**REWARD),
    "83050189": lambda: methods.rloo(**REWARD),
    "7a6ebe4b": lambda: methods.drgrpo(**REWARD),
    "3cb4b6b8": lambda: methods.gspo(**REWARD),
    "0cd034ec": lambda: methods.dapo(**REWARD),
    "811388cc": lambda: methods.ppo(**REWARD),
    "e62903dc": lambda: methods.rft(**REWARD),
    "fee78344": lambda: methods.rrpo(**REWARD, projection=methods.Projection(tau=0.1)),  # its default then
    "3b741e78": methods.sft,
    "0f4dde6e": methods.dpo,
    "15a3b9f4": methods.kto,
    "98063e55": methods.reward_model,
    "909ce464": methods.tapr,
    "905a60c6": methods.pats_sft,
    "62430f80": lambda: methods.harness(**REWARD),
    "b83e6ccc": methods.robustness,
    "12766641": methods.reguide,
    "f4905a1b": lambda: methods.sft(**REWARD),
    "da2e4964": lambda: methods.dpo(**REWARD),
    "38ed9b8b": lambda: methods.kto(**REWARD),
    "9f1648dc": lambda: methods.pipo(methods.grpo(**REWARD)),
    "ac2ec939": lambda: methods.rail(methods.grpo(**REWARD)),
    "20cb3511": lambda: methods.pats(methods.grpo(**REWARD)),
    "b9acf538": lambda: methods.distill(update=methods.Update(loss=losses.distill, teacher="tiny")),
    "38b52201": lambda: methods.grape(rubric=RUBRIC, judge="tiny"),
    "cd207ebc": lambda: methods.robustness(hardening=methods.Hardening(harden="grpo")),
    "c80c4d9c": lambda: methods.robustness(hardening=methods.Hardening(harden="dpo")),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_method_object_keeps_the_name_that_its_stored_runs_have(name):
    assert settings_digest(NAMES[name]()) == name
