"""Which runs a sweep starts, skips and repeats."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo.cli import main
from jaxpo.runs import checkpoint
from jaxpo.sweeps import record
from jaxpo.sweeps.plan import make_plan
from jaxpo.sweeps.spec import read_spec
from tests import helpers
from tests.sweeps.specs import ARGS, spec, untimed, write

pytestmark = pytest.mark.integration

GRID = {"lr": [1e-3, 1e-2]}


def sweep(table, out="out"):
    return jaxpo.sweep(table, out=out, quiet=True)


def folders(table):
    return jaxpo.sweep(table, dry_run=True, quiet=True).runs.run.tolist()


def test_a_second_sweep_runs_only_what_is_new(simulator):
    def started(table):
        simulator.calls.clear()
        sweep(table)
        return [(call["lr"], call["seed"]) for call in simulator.calls]

    assert started(spec(grid=GRID)) == [(1e-3, 0), (1e-2, 0), (1e-3, 1), (1e-2, 1)]
    assert started(spec(grid=GRID)) == []
    assert started(spec(grid=GRID, seeds=[0, 1, 7])) == [(1e-3, 7), (1e-2, 7)]
    assert started(spec(grid={"lr": [0.5, 1e-2]})) == [(0.5, 0), (0.5, 1)]
    assert started(spec({"save_every": 1}, arms={"renamed": {"lr": 0.5}, "other": {"lr": 1e-3}})) == []


def test_a_folder_is_named_by_what_the_arguments_mean():
    usual = folders(spec())
    for same in ({"kl": 0}, {"loss": "grpo", "loss.clip_low": 0.2}, {"steps": "2"}, {"reward": "./my.py:high"}):
        assert folders(spec(same)) == usual
    changes = [{"kl": 0.1}, {"loss.clip_low": 0.1}, {"loss": "gspo"}, {"steps": 3}, {"advantage.scale": False}]
    names = [folders(spec(change))[0] for change in changes] + [folders(spec(method=m))[0] for m in ("dapo", "pipo")]
    names += [folders(spec({"loss": "grpo"}, method="dapo"))[0], folders(spec({"base": "gspo"}, method="pipo"))[0]]
    assert len({*names, usual[0]}) == len(names) + 1


def test_a_folders_name_is_the_same_in_every_release():
    """Otherwise an upgrade would run every finished sweep again."""
    args = {"model": "tiny", "data": "sums", "reward": "exact_match", "lr": 1e-3, "loss.clip_high": 0.3}
    assert folders({"method": "grpo", "seeds": [4], "args": args}) == ["runs/grpo-44b1410635-seed4"]


HELPED = """
import jax.numpy as jnp
from neighbour import SHIFT
TABLE = {"scale": 1}
TABLE["more"] = 2
def helper(x):
    return x * TABLE["scale"] + SHIFT
def loss(logp):
    return -helper(jnp.abs(logp))
def unrelated():
    return 3
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "repeats"),
    [
        ("helped.py", "-helper", "helper", True),
        ("helped.py", "x * TABLE", "x / TABLE", True),
        ("helped.py", '"scale": 1', '"scale": 10', True),
        ("helped.py", "= 2", "= 20", True),
        ("neighbour.py", "0", "10", True),
        ("held.jsonl", "1&2", "10&2", True),
        ("my.py", "127", "99", True),
        ("helped.py", "return 3", "return 30", False),
        ("my.py", "-scale", "scale", False),
    ],
)
def test_an_edit_repeats_the_runs_that_it_could_change(project, simulator, file, old, new, repeats):
    (project / "helped.py").write_text(HELPED)
    (project / "neighbour.py").write_text("SHIFT = 0")
    table = spec({"loss": "helped.py:loss", "reward": "brevity,0.5*my.py:high"}, seeds=[0])
    before = set(sweep(table).runs.run)
    (project / file).write_text((project / file).read_text().replace(old, new))
    assert (make_plan(read_spec(table), project / "out").jobs.keys() != before) == repeats


def test_an_edit_during_a_sweep_cannot_mix_two_versions_in_one_arm(project, simulator):
    def edit(arguments, split):
        (project / "my.py").write_text((project / "my.py").read_text().replace("127", "99"))
        return 0.5

    simulator.result = edit
    assert list(sweep(spec()).failed.values()) == [
        "the source of high has changed since this sweep began. Run it again."
    ]


def test_functions_that_differ_only_in_the_values_they_hold_are_different_runs():
    def scaled(factors):
        return lambda logp, advantage: -factors[0] * logp * advantage

    class Shifted:
        def __init__(self, by):
            self.by = by

        def __call__(self, logp):
            return logp + self.by

    def of_global(value):
        names = {"SCALE": value, "__name__": "notebook"}
        exec("def helper(x): return [SCALE * y for y in x]\ndef loss(logp): return helper(logp)", names)
        return names["loss"]

    def losses():
        for value in (1.0, 2.0):
            yield from (scaled([value]), scaled(np.array([value])), Shifted(value), of_global(value))
            yield functools.partial(jaxpo.losses.grpo, clip_low=value)

    first, again = ([*make_plan(read_spec(spec(grid={"loss": [*losses()]}, seeds=[0])), Path()).jobs] for _ in "12")
    assert first == again and len(first) == 10


def test_paths_are_relative_to_the_file_and_the_project_may_move(project, monkeypatch, simulator, tmp_path_factory):
    write(project / "s.toml", spec())
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.chdir(elsewhere)
    assert sweep(project / "s.toml").path == elsewhere / "out"
    shutil.copytree(project, elsewhere / "moved")
    assert sweep("moved/s.toml").runs.status.tolist() == ["finished"] * 2 and len(simulator.calls) == 2


def test_tuning_seeds_choose_and_only_the_choice_meets_the_other_seeds(simulator):
    simulator.result = lambda a, split: int((a["lr"] == (1e-2 if a["kl"] else 1e-3)) == (split == "eval"))
    arms = {"a": {}, "b": {"kl": 0.1}, "untuned": {"lr": 0.5}}
    results = sweep(spec(grid=GRID, arms=arms, tuning_seeds=[9]))
    assert [(call["kl"], call["lr"], call["seed"]) for call in simulator.calls if call["seed"] != 1] == [
        *((0, 1e-3, 9), (0, 1e-2, 9), (0.1, 1e-3, 9), (0.1, 1e-2, 9), (0, 0.5, 0)),
        *((0, 1e-3, 0), (0.1, 1e-2, 0)),
    ]
    assert results.arms.chosen.tolist() == ["lr=0.001", "lr=0.01", ""] and len(results.runs) == 4 + 6


def test_a_failed_run_is_recorded_the_rest_go_on_and_it_is_tried_again(project, simulator, capsys):
    def result(arguments, split):
        return 1 / (arguments["kl"] == 0 or arguments["seed"] == 1)

    simulator.result, file = result, write(project / "s.toml", spec(arms={"a": {}, "b": {"kl": 0.1}}))
    assert main(["sweep", file, "--out", "out"]) == 1
    results = jaxpo.Results("out")
    ((name, error),) = results.failed.items()
    assert error.startswith("ZeroDivisionError") and "Traceback" in record.error_file(results.path, name).read_text()
    assert results.runs.status.tolist() == ["finished", "finished", "failed", "finished"]
    assert results.arms.verdict.b == "incomplete" and "1 of 4 runs failed" in capsys.readouterr().out

    simulator.result, simulator.calls = lambda arguments, split: 1, []
    assert main(["sweep", file, "--out", "out"]) == 0
    assert len(simulator.calls) == 1 and not list((results.path / "errors").iterdir())


def test_runs_whose_warm_start_failed_say_so(simulator):
    simulator.result = lambda arguments, split: 1 / 0
    results = sweep(spec(warm_start={"steps": 1}))
    assert len(simulator.calls) == 1 and len(results.failed) == 2
    assert all(error.startswith("Its warm start failed: ZeroDivisionError") for error in results.failed.values())


def test_one_folder_takes_one_sweep_at_a_time(project, simulator):
    with record.locked(project / "out"), pytest.raises(jaxpo.InputError, match="Another process"):
        sweep(spec())


@pytest.mark.integration
def test_a_sweeps_run_is_the_run_that_train_gives_after_the_one_warm_start(project):
    arms = {"grpo": {}, "sft": {"method": "sft", "without": ["group_size"]}}
    table = spec({"lr": 1e-3}, warm_start={"steps": 2, "batch_size": 2, "lr": 1e-2}, arms=arms, seeds=[3])
    results = sweep(table)
    assert len(list((results.path / "warm_starts").iterdir())) == 1 and not results.failed
    warm = helpers.train("sft", "rows.jsonl", "warm", steps=2, lr=1e-2)
    alone = jaxpo.train("grpo", **ARGS | {"model": warm}, lr=1e-3, seed=3, out="alone", quiet=True)
    helpers.assert_same_run(jaxpo.Run(results.path / results.runs.run[0]), alone)
    assert results.runs["test/reward"][0] == alone.curve("test/reward")[2]
    assert results.runs.sampled_tokens.tolist() == [sum(alone.curve("tokens").values()), 0]
    assert results.arms.start.grpo == results.arms.start.sft == alone.curve("test/reward")[0]

    # Checkpoints are most of a sweep's size, and its results do not need them.
    for checkpoints in results.path.glob("*/*/checkpoints"):
        shutil.rmtree(checkpoints)
    assert untimed(sweep(table)) == untimed(results)


@pytest.mark.integration
def test_an_interrupted_sweep_resumes_its_partial_run(monkeypatch):
    table, save, saves = spec({"save_every": 1}, grid=GRID, seeds=[0]), checkpoint.save, []

    def interrupted(*arguments, **more):
        saves.append(arguments[1])
        if len(saves) == 4:
            raise KeyboardInterrupt
        return save(*arguments, **more)

    unbroken = sweep(table, "unbroken")
    monkeypatch.setattr(checkpoint, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep(table)
    assert jaxpo.report("out").runs.status.tolist() == ["finished", "partial"]
    assert untimed(sweep(table)) == untimed(unbroken) and saves == [1, 2, 1, 2, 2]


FLOATS = {"lr": [1e-3, 2e-3], "weight_decay": [0.0, 0.1], "max_grad_norm": [1.0, 0.0], "adam_b2": [0.999, 0.9]}
ONLINE = FLOATS | {"temperature": [1.0, 0.7], "kl": [0.1, 0.2], "loss.clip_high": [0.2, 0.3]}


@pytest.mark.parametrize(
    ("method", "args", "floats"),
    [
        ("grpo", {}, FLOATS | {"temperature": [1.0, 0.7], "loss.clip_high": [0.2, 0.3]}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("grpo", {"loss": "my.py:plain"}, {"loss.scale": [1, 2.5], "importance_cap": [2, 3]}),
                ("pipo", {"window": 2, "steps": 4}, ONLINE | {"damping": [0.1, 0.5], "signal_cap": [1, 2]}),
                ("ppo", {}, ONLINE | {"gamma": [1.0, 0.9], "lam": [0.9, 0.5], "value_weight": [0.1, 1]}),
                (
                    "rrpo",
                    {"projection_steps": 2, "control": "shuffled"},
                    {"tau": [0.1, 0.2], "projection_lr": [1e-3, 1e-2]},
                ),
                (
                    "dpo",
                    {"data": "sums:below=9,pairs", "eval_data": None, "test_data": None, "group_size": None},
                    {"loss.beta": [0.1, 0.5]},
                ),
            ]
        ),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_other_floats_and_seeds_compile_nothing(method, args, floats):
    first, second = ({key: values[index] for key, values in floats.items()} for index in (0, 1))
    compiled = []

    def listener(event, seconds, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(fun_name)

    assert not sweep(spec(args | first, method=method, seeds=[0])).failed
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        assert not sweep(spec(args | second, method=method, seeds=[1])).failed
        jax.jit(lambda x: x + 1)(0)  # shows that the listener hears
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert compiled == ["jit(<lambda>)"]
