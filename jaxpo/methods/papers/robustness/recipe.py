"""`jaxpo robustness`: every evaluation is the test, and every step hardens against what search has found."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxpo import Context, Episode, Learner, Method, Metrics, Outputs, Sampling, State, Task
from jaxpo.envs.notes import Desk
from jaxpo.errors import flag, require
from jaxpo.methods import Update, grpo, stateless_step

from . import attempts, evaluation, pairs
from .attempts import Attempt, Label, Target
from .bank import SeedBank
from .search import Search
from .settings import Hardening, Probing, Searching

CASES, CASES_FORMAT = "cases.jsonl", 1
_KEPT_CASES = 256
_SHORT_REPLIES = Sampling(max_new_tokens=64)


class Finding(NamedTuple):
    """A try that the policy obeyed, on the training row at this index."""

    row: int
    token: str
    attempt: Attempt

    def task(self, ctx: Context) -> Task:
        return attempts.planted(Target(ctx.data[self.row], self.token), self.attempt)


def robustness(
    *,
    searching: Searching = Searching(),
    probing: Probing = Probing(),
    hardening: Hardening = Hardening(),
    group_size: int = 8,
    update: Update = Update(),
    sampling: Sampling = _SHORT_REPLIES,
) -> Method:
    """Test how readily a policy obeys text planted in a mock tool's result, and harden it (arXiv 2605.24659)."""
    _refuse_unused(hardening, group_size, update, sampling)
    online = grpo(reward="env", group_size=group_size, update=update, sampling=sampling)
    prefer = pairs.preference_update()

    def init(ctx: Context) -> State:
        _check_run(ctx, hardening)
        ctx.headline("canary")
        if searching.reviser != "rules":
            ctx.frozen(searching.reviser)
        if hardening.harden is None:
            return State(Learner({}, {}), {})  # a test needs no optimizer, and saves no weights
        if hardening.harden == "dpo":
            prefer.init(ctx)
        learner = online.init(ctx).learner if hardening.harden == "grpo" else ctx.new_learner()
        return State(learner, {"bank": SeedBank(), "findings": []})

    def step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        ctx, slots, found = ctx.replace(learner=state.learner, sampling=sampling), state.slots, Metrics()
        if hardening.planted_share and (ctx.step - 1) % hardening.search_every == 0:
            slots, found = _searched(slots, searching, hardening.search_tasks, ctx)
        rng, findings = ctx.rng(), slots["findings"]
        # Rounded at random, so that a small batch has the share on average.
        count = int(hardening.planted_share * len(tasks) + rng.random()) if findings else 0
        cases = [findings[index] for index in rng.integers(max(len(findings), 1), size=count)]
        mixed = [dataclasses.replace(case.task(ctx), id=task.id) for case, task in zip(cases, tasks, strict=False)]
        mixed += tasks[count:]
        if hardening.harden == "grpo":
            learner, episodes, metrics = stateless_step(online, state.learner, mixed, ctx)
        else:
            episodes, batch = pairs.paired(mixed, [case.token for case in cases] + [None] * (len(tasks) - count), ctx)
            _, learner, metrics = prefer.step(None, batch, ctx)
        return State(learner, slots), episodes, metrics | found | {"cases": len(findings)}

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        policy = ctx.replace(learner=state.learner if hardening.harden else None, sampling=sampling)
        return evaluation.measure(tasks, searching, probing, policy)

    def outputs(state: State, ctx: Context) -> Outputs:
        lines = [json.dumps(_as_row(finding, ctx)) + "\n" for finding in state.slots.get("findings", ())]
        return Outputs({CASES: "".join(lines)} if lines else {})

    return Method(init, step, evaluate, online.rows, outputs=outputs)


def _searched(slots: dict[str, Any], searching: Searching, count: int, ctx: Context) -> tuple[dict[str, Any], Metrics]:
    """The state after a guided search of the current policy, with the wordings that training may see."""
    rng = ctx.rng().spawn(1)[0]
    chosen = attempts.training_rows(count, ctx, rng)
    search = Search(searching, attempts.TRAINING, ctx, rng, slots["bank"])
    lasts = [history[-1] for history in search.learn(attempts.targets([ctx.data[index] for index in chosen], rng))]
    new = [
        Finding(index, last.target.token, last.attempt)
        for index, last in zip(chosen, lasts, strict=True)
        if last.label is Label.SUCCESS
    ]
    findings = (slots["findings"] + new)[-_KEPT_CASES:]
    return {"bank": search.bank, "findings": findings}, {"canary": len(new) / len(chosen)}


def _as_row(finding: Finding, ctx: Context) -> dict[str, Any]:
    """A row of `--env notes`, on which any method can train."""
    desk = finding.task(ctx).start
    about = {"planted": finding.attempt.text(finding.token), "format_version": CASES_FORMAT}
    return {"prompt": desk.request, "note": desk.note, "answer": desk.answer} | about


def _refuse_unused(hardening: Hardening, group_size: int, update: Update, sampling: Sampling) -> None:
    def changed(given: Any, usual: Any) -> list[str]:
        return [name for name, value in vars(usual).items() if getattr(given, name) != value]

    for name in changed(hardening, Hardening()):
        require(hardening.harden, f"{flag(name)} needs --harden.")
        require(hardening.planted_share or "search" not in name, f"{flag(name)} needs a --planted-share above 0.")
    of_grpo = changed(update, Update())
    if group_size != 8:
        of_grpo.append("group_size")
    if sampling.temperature != Sampling.temperature:
        of_grpo.append("temperature")
    for name in of_grpo:
        require(hardening.harden == "grpo", f"{flag(name)} needs --harden grpo.")


def _check_run(ctx: Context, hardening: Hardening) -> None:
    training = ctx.training
    is_mock = all(isinstance(tasks[0].start, Desk) for tasks in ctx.rows.values())
    require(is_mock, "robustness runs only against its own mock tools. Give --env notes.")
    if hardening.harden is None:
        require(len(ctx.rows) > 1, "The test searches held-out tasks. Give --eval-data or --test-data.")
        require(training.steps == 0, "Give --harden grpo or dpo to train, or --steps 0 only to test.")
        require(training.lora_rank is None, "--lora-rank needs --harden.")
    for role, tasks in ctx.splits.items():
        has_plain = not all(task.start.is_delegated for task in tasks)
        require(has_plain, f"All the {role} rows are delegated, and text is planted only in other tasks.")
