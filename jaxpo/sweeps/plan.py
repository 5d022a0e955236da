"""From a spec to jobs: each point's flags are checked, and name the folder of its runs."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.commands import train
from jaxpo.commands.options import REQUIRED, resolve, with_implied_reward
from jaxpo.devices.hosts import Cluster
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.identity.parts import GLOBAL
from jaxpo.methods.recipes import method_type
from jaxpo.runs.procedure import Procedure
from jaxpo.runs.record import FREE
from jaxpo.sweeps import first_names, record, summaries
from jaxpo.sweeps.arms import ARM_KEYS, Arm, Settings, describe, for_the_record, split_warm_start
from jaxpo.sweeps.contents import contents_of, of_environment
from jaxpo.sweeps.jobs import Digests, Job, in_sweep_terms, parts_on_disk
from jaxpo.sweeps.record import ArmEntry, PointEntry, SweepRecord
from jaxpo.sweeps.reuse import Folders
from jaxpo.sweeps.spec import KEYS, TABLES, Spec
from jaxpo.usercode import Function

_EACH = "each"


@dataclasses.dataclass(frozen=True)
class Plan:
    """`jobs` holds every run that may be needed, by its folder; `record` says which arm and point each belongs to."""

    jobs: dict[str, Job]
    record: SweepRecord
    adopted: dict[str, str]


def make_plan(spec: Spec, out: Path, may_coincide: bool = False) -> Plan:
    planner, arms = _Planner(spec, out), list[ArmEntry]()
    with contextlib.chdir(spec.directory):
        for arm in spec.arms:
            points = [planner.point(arm, settings) for settings in arm.points]
            compared = {key: for_the_record(value) for key, value in arm.compared.items()}
            arms.append(
                {"name": arm.name, "table": arm.table, "compared": compared, "baseline": arm.baseline, "points": points}
            )
    if not may_coincide:
        _refuse_duplicates(arms)
    planned = SweepRecord(
        format_version=record.FORMAT_VERSION,
        seeds=list(spec.seeds),
        tuning_seeds=list(spec.tuning_seeds),
        metric=spec.metric,
        goal=spec.goal,
        also=list(spec.also),
        arms=arms,
    )
    if spec.effect is not None:
        planned["effect"] = spec.effect
    _require_curves(spec, planner.jobs)
    return Plan(planner.jobs, planned, planner.folders.adopted)


def _require_curves(spec: Spec, jobs: dict[str, Job]) -> None:
    for name in (spec.metric or "", *spec.also):
        if (summary := summaries.parse(name)) is None or summary.is_of_training:
            continue
        for job in jobs.values():
            is_trained = job.name.startswith(record.RUNS) and job.options.get("steps") != 0
            require(
                not is_trained or job.options.get("eval_every"),
                f"{job.point}: {name} is read from the validation curve, so give eval_every.",
            )


class _Named(NamedTuple):
    """What the runs of one point have in common."""

    stem: str  # of their folders' names; the same for runs that must give the same result
    method: str
    digests: Digests


class _Planner:
    def __init__(self, spec: Spec, out: Path) -> None:
        self.spec, self.out, self.folders = spec, out, Folders(out)
        self.jobs: dict[str, Job] = {}

    def point(self, arm: Arm, settings: Settings) -> PointEntry:
        """Add the point's jobs, and give its entry in the record."""
        label = arm.name + (f" at {describe(settings)}" if settings else "")
        options, warm = split_warm_start(arm.fixed | arm.compared | settings)
        is_for_each = warm.get("seed") == _EACH
        if is_for_each:
            del warm["seed"]
        start, model = None, None
        if warm or is_for_each:
            start = self._warm_start(warm, options, f"The warm start of {arm.name}")
            model = f"{start.name}-{_EACH}" if is_for_each else start.name
        if options.get("wandb"):
            options.setdefault("wandb_group", arm.name)
        method = options.pop("method")
        with _located(f"The arm {label}"):
            named = _name(method, options | ({"model": model} if start else {}), self.folders)
        tuning = self.spec.tuning_seeds if len(arm.points) > 1 else ()
        names = {seed: f"{record.RUNS}/{named.stem}-seed{seed}" for seed in (*tuning, *self.spec.seeds)}
        for seed, name in names.items():
            own, after = options | {"seed": seed}, start
            if after is not None:
                if is_for_each:
                    after = dataclasses.replace(after, name=f"{model}{seed}", options=after.options | {"seed": seed})
                after = self.jobs.setdefault(after.name, after)
                own["model"] = str(self.out / after.name)
            self.jobs.setdefault(
                name, Job(name, label, method, own, named.digests, self.spec.directory, self.out, after)
            )
        return {
            "settings": {key: for_the_record(value) for key, value in settings.items()},
            "method": named.method,
            "warm_start": model,
            "runs": {str(seed): name for seed, name in names.items()},
        }

    def _warm_start(self, own: Settings, of_arm: Settings, about: str) -> Job:
        own = dict(own)
        method = own.pop("method", "sft")
        with _located(about):
            inherited = method_type(_recipe(method)).inputs_type.inherited
            if not own.keys() & {"data", "env"}:
                inherited = (*inherited, "env")
            options = {key: value for key, value in of_arm.items() if key.partition(".")[0] in inherited} | own
            require("out" not in own, "out cannot be set. The sweep names each run's folder.")
            is_twice = "model" in own and "model" in of_arm
            require(not is_twice, "model is given twice. Runs start from the warm start's result.")
            named = _name(method, options, self.folders)
        name = f"{record.WARM_STARTS}/{named.stem}"
        return Job(name, "warm start", method, options, named.digests, self.spec.directory, self.out)


def _recipe(method: Any) -> Function:
    require(isinstance(method, str | Procedure) or callable(method), f"method must be a name, not {method!r}.")
    return train.as_recipe(method)


def _name(method: Any, options: Settings, folders: Folders) -> _Named:
    for field in dataclasses.fields(Cluster):
        require(field.name not in options, f"{field.name} cannot be set. Each run of a sweep trains on one host.")
    options = options | {"out": ""}
    known = train.train_options(_recipe(method), options)
    for key in options:
        if key.partition(".")[0] not in known:
            raise InputError(f"its method has no option {key!r}.{_hint_for(key, known)}")
    options = with_implied_reward(known, options)
    _, inputs, *_, arguments, identity = train.request(method, options)

    # Only what differs from the defaults counts, so an option that a later release adds renames nothing.
    needed = {k: v for k, v in options.items() if k in known and (known[k].default is REQUIRED or known[k].is_recipe)}
    defaults = {k: v for k, v in resolve(known, needed, "sweep").arguments.items() if k not in needed}
    if options.get("steps") is None and known["steps"].default is None:
        del arguments["steps"]  # which follow from the other options
    chosen = {k: v for k, v in arguments.items() if k not in FREE and defaults.get(k, REQUIRED) != v}
    contents = contents_of(value for value in chosen.values() if not str(value).startswith(f"{record.WARM_STARTS}/"))
    # Global values are left to `stem_for`, since only a run shows which of them are caches.
    code = {name: digest for name, digest in identity.parts.items() if not name.startswith(GLOBAL)}
    read = contents | of_environment(getattr(inputs, "env", None))
    digest = hashlib.sha256(json.dumps([chosen, read, code], sort_keys=True).encode()).hexdigest()
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", arguments["method"].rpartition(":")[2])[-30:].strip("-")

    def first_name() -> str:
        return f"{readable}-{first_names.digest(chosen, options | {'method': method})[:10]}"

    stem = folders.stem_for(f"{readable}-{digest[:10]}", identity, first_name)
    return _Named(stem, arguments["method"], Digests(contents, identity.parts, parts_on_disk(identity)))


def _hint_for(key: str, known: Iterable[str]) -> str:
    if key in TABLES:
        return f" {key} is a table of its own, [{key}]."
    if key in KEYS:
        return f" {key} is set above the first table."
    return did_you_mean(key, {*known, *ARM_KEYS} - {"seed", "out"}) or " If it is for other arms, name it in `without`."


@contextlib.contextmanager
def _located(about: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{about}: {in_sweep_terms(str(error))}") from None


def _refuse_duplicates(arms: list[ArmEntry]) -> None:
    """Two tables may share a run, as ablations share their default. Nothing else may."""
    why = "they differ in nothing that changes a result"
    by_table: dict[str, dict[str, str]] = {}
    for arm in arms:
        for point in arm["points"]:
            seen, label = by_table.setdefault(arm["table"], {}), describe(arm["compared"] | point["settings"])
            run = _any_run(point)
            require(run not in seen, f"In the arm {arm['table']}, {seen.get(run)} and {label} are one run: {why}.")
            seen[run] = label
    tables: dict[frozenset[str], str] = {}
    for table, runs in by_table.items():
        first = tables.setdefault(frozenset(runs), table)
        require(first == table, f"The arms {first} and {table} are duplicates: {why}.")


def _any_run(point: PointEntry) -> str:
    return list(point["runs"].values())[-1]
