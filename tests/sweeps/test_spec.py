"""What a sweep file means, and the mistakes in one that are refused before any run starts."""

import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxpo
from jaxpo.cli import main
from jaxpo.rewards import expressions
from jaxpo.sweeps.spec import read_spec
from tests.sweeps.specs import spec, write

EXPERIMENTS = sorted((Path(__file__).parents[2] / "experiments").glob("*/*.toml"))
TWO = {"a": {}, "b": {"kl": 0.1}}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (spec(sedes=[1]), "no key 'sedes'. Did you mean 'seeds'"),
        (spec(lr=0.1), "A flag goes under [args]"),
        (spec(seeds=None), "needs seeds"),
        (spec(seeds=5), "list the seeds themselves"),
        (spec(seeds=[]), "seeds is empty"),
        (spec(seeds=[1, 1]), "seeds has 1 twice"),
        (spec(seeds=[0.5]), "whole numbers"),
        (spec(seeds={"count": 5}), "a range of whole numbers"),
        (spec(seeds={"first": 0, "count": 2.5}), "a range of whole numbers"),
        (spec(seeds={"first": 0, "count": 0}), "seeds is empty"),
        (spec(seeds={"first": -1, "count": 3}), "from 0 up"),
        (spec(seeds={"first": 0, "count": 10**12}), "above 100,000"),
        (spec(tuning_seeds=[1], grid={"lr": [0.1, 0.2]}), "must differ from seeds"),
        (spec(tuning_seeds=[9]), "no arm has settings to choose among"),
        (spec(format_version=2), "Upgrade jaxpo"),
        (spec(method=None), "needs a method"),
        (spec(method="grop"), "Did you mean 'grpo'"),
        (spec(method=3), "method must be a name"),
        (spec({"group_sise": 4}), "Did you mean 'group_size'"),
        (spec({"batch-size": 4}), "Did you mean 'batch_size'"),
        (spec({"steps": 1.5}), "`steps` must be a whole number"),
        (spec({"lr": [0.1, 0.2]}), "`lr` must be a number"),
        (spec({"seed": 1}), "List them in `seeds`"),
        (spec({"out": "x"}), "names each run's folder"),
        (spec({"hosts": 2}), "trains on one host"),
        (spec({"loss": {"clip": 0.1}}), "Did you mean 'clip_low'"),
        (spec({"loss": "my.py:misnamed"}), "Did you mean 'advantage'"),
        (spec({"data": "absent.jsonl"}), "no data file absent.jsonl"),
        (spec({"mesh": "fsdp=16"}), "needs 16 devices"),
        (spec({"max_length": 9}), "too long"),
        (spec({"eval_data": None, "eval_every": 1}), "`eval_every` needs `eval_data`"),
        (spec(grid={"lr": []}), "[grid] lr is empty"),
        (spec(grid={}), "[grid] is empty"),
        (spec(grid={"lr": 0.1}), "must be a list, as in [0.1]"),
        (spec(grid={"lr": [0.1, "fast"]}), "at lr=fast: `lr` must be a number"),
        (spec(grid={"lr": [0.1, 0.1]}), "has 0.1 twice"),
        (spec(grid={"kl": [1, 1.0]}), "are one run"),
        (spec(grid={"lrr": [0.1]}), "Did you mean 'lr'"),
        (spec(grid={"steps": [1]}), "steps is given twice"),
        (spec({"group_size": None}, grid={"group_size": [4, 1]}), "at group_size=1"),
        (spec(grid={key: list(range(99)) for key in "abcde"}), "19,019,800,998 runs, above the limit of 1,000"),
        (spec(grid={"lr": [0.1, 0.2]}, max_runs=3), "4 runs, above the limit of 3"),
        (spec(random={"lr": {"log_uniform": [1e-5, 1e-3]}}), "needs points"),
        (spec(random={"points": 2}), "no key to draw"),
        (spec(random={"points": 2, "lr": {"loguniform": [1, 2]}}), "Did you mean 'log_uniform'"),
        (spec(random={"points": 2, "lr": [1, 2]}), "must name a distribution"),
        (spec(random={"points": 2, "lr": {"log_uniform": [0, 2]}}), "ends above 0"),
        (spec(random={"points": 2, "lr": {"uniform": [2, 1]}}), "the lower first"),
        (spec(random={"points": 0, "lr": {"uniform": [1, 2]}}), "points must be a whole number from 1"),
        (spec(arms={"a": {}, "b": {"kl": 0.0}}), "a and b are duplicates"),
        (spec(arms={"a": {}, "b": {"save_every": 7}}), "a and b are duplicates"),
        (spec(arms={"a": {}, "b": 3}), "arms.b must be a table"),
        (spec(arms={"a\nb": {}}), "cannot be an arm's name"),
        (spec(arms={"a": {}, "b": {"baselin": "a"}}), "Did you mean 'baseline'"),
        (spec(arms={"a": {}, "b": {"method": "sft"}}), "name it in `without`"),
        (spec(arms={"a": {}, "b": {"without": ["group_sise"]}}), "Did you mean 'group_size'"),
        (spec(arms={"a": {"steps": 1}, "b": {"steps": 3}}), "Every arm replaces or drops the shared steps"),
        (spec(arms={"mine": {}, "b": {"kl": 0.1}}, baseline="mien"), "Did you mean 'mine'"),
        (spec(arms={"a": {"grid": {"lr": [1, 2]}}, "b": {}}, compare=["lr"]), "a (lr=1); a (lr=2)"),
        (spec(grid={"lr": [0.1]}, compare=["lrr"]), "in no grid. Did you mean 'lr'"),
        (spec(warm_start={"stepz": 1}), "The warm start of grpo: its method has no option 'stepz'"),
        (spec(metric="rewrd"), "Did you mean 'reward'"),
        (spec(metric="test/reward"), "Give the metric as 'reward'"),
        (spec(metric="step_seconds"), "Say whether more step_seconds is better"),
        (spec({"baseline": "a"}), "baseline is set above the first table"),
        (spec(warm_start="runs/sft"), "To start from a run, set model"),
        (spec(warm_start={"model": "tiny"}), "model is given twice"),
        (spec(grid={"lr": [1, 2, 3]}, tuning_seeds=[9], max_runs=4), "5 runs, above"),
        (spec({"lr": 10**400}), "`lr` must be a number"),
        (spec(slurm={"setup": [1]}), "a list of shell lines"),
        (spec(goal="up"), '"max" or "min"'),
        (spec(slurm={"partiton": "x"}), "Did you mean 'partition'"),
        (spec(slurm={"time": "1:00"}), "time must be a whole number"),
        ("[arms.a]\n[arms.a]\n", "each arm, needs a name of its own"),
        ('[args]\nloss = "ipo"\nloss.beta = 1\n', 'as "loss.beta"'),
        ("seeds = [", "not valid TOML"),
    ],
    ids=lambda case: case[:40] if isinstance(case, str) else "",
)
def test_a_mistake_is_refused_before_anything_is_written(table, expected, project, capsys, no_loading):
    file = project / "sweep.toml"
    file.write_text(table) if isinstance(table, str) else write(file, table)
    assert main(["sweep", str(file), "--out", "out"]) == 2
    message = capsys.readouterr().err
    assert expected in message and message.count("\n") == 1
    assert not (project / "out").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["sweep"], "Name the sweep file"),
        (["sweep", "absent.toml", "--out", "out"], "no sweep file"),
        (["sweep", "s.toml"], "needs --out"),
        (["sweep", "s.toml", "--out", "."], "holds files that are not a sweep's"),
        (["sweep", "s.toml", "--out", "my.py"], "is a file"),
        (["sweep", "s.toml", "--out", "out", "--worker", "2"], "Did you mean '--workers'"),
        (["sweep", "s.toml", "--out", "out", "--workers", "0"], "at least 1"),
        (["sweep", "s.toml", "--out", "out", "--slurm"], "needs a [slurm] table with time"),
        (["report", "."], "nor a sweep's"),
    ],
)
def test_a_mistaken_command_is_refused(words, expected, project, capsys):
    write(project / "s.toml", spec())
    assert main(words) == 2 and expected in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(encoding, project):
    (project / "s.toml").write_bytes('method = "grpo"\r\nseeds = [3]\r\n[arms."né"]\r\n'.encode(encoding))
    assert [arm.name for arm in read_spec(project / "s.toml").arms] == ["né"]


def test_an_arm_replaces_drops_and_adds_to_what_is_shared():
    arms = {
        "shared": {},
        "fixed": {"lr": 9},
        "own": {"grid": {"steps": [5, 6]}, "without": ["loss", "lr"]},
        "nested": {"args": {"loss": {"clip_low": 0.5}}},
    }
    table = {"method": "grpo", "seeds": [0], "args": {"steps": 1, "loss.clip_low": 0.1}, "grid": {"lr": [1, 2]}}
    found = {arm.name: [arm.fixed | point for point in arm.points] for arm in read_spec(table | {"arms": arms}).arms}
    usual = {"method": "grpo", "steps": 1, "loss.clip_low": 0.1}
    assert found == {
        "shared": [usual | {"lr": 1}, usual | {"lr": 2}],
        "fixed": [usual | {"lr": 9}],
        "own": [{"method": "grpo", "steps": 5}, {"method": "grpo", "steps": 6}],
        "nested": [usual | {"loss.clip_low": 0.5, "lr": lr} for lr in (1, 2)],
    }


@pytest.mark.parametrize(
    ("keys", "baselines"),
    [
        ({"arms": TWO}, {"a": None, "b": "a"}),
        ({"arms": TWO, "baseline": "b"}, {"a": "b", "b": None}),
        ({"arms": TWO | {"c": {"baseline": "b"}}}, {"a": None, "b": None, "c": "b"}),
        ({"grid": {"lr": [1, 2]}, "compare": ["lr"]}, {"grpo (lr=1)": None, "grpo (lr=2)": "grpo (lr=1)"}),
        (
            {"arms": TWO, "grid": {"lr": [1, 2]}, "compare": ["lr"]},
            {"a (lr=1)": None, "a (lr=2)": None, "b (lr=1)": "a (lr=1)", "b (lr=2)": "a (lr=2)"},
        ),
        (
            {"arms": {"a": {}, "b": {"grid": {"kl": [1, 2]}, "compare": ["kl"]}}},
            {"a": None, "b (kl=1)": "a", "b (kl=2)": "a"},
        ),
    ],
)
def test_each_arm_finds_its_baseline(keys, baselines):
    assert {arm.name: arm.baseline for arm in read_spec(spec(**keys)).arms} == baselines


def draws(points, **more):
    axes = {"lr": {"log_uniform": [1e-6, 1e-2]}, "kl": {"uniform": [0, 0.5]}, "epochs": {"integers": [1, 4]}}
    return read_spec(spec(random=axes | {"points": points} | more, seeds=[0])).arms[0].points


def test_random_search_draws_from_the_distributions_it_names():
    points = draws(800, loss={"choice": ["grpo", "gspo"]})
    column = {key: np.array([point[key] for point in points]) for key in points[0]}
    assert stats.kstest(column["lr"], stats.loguniform(1e-6, 1e-2).cdf).pvalue > 0.01
    assert stats.kstest(column["kl"], stats.uniform(0, 0.5).cdf).pvalue > 0.01
    assert abs(stats.spearmanr(column["lr"], column["kl"]).statistic) < 0.1
    for key, values in (("epochs", [1, 2, 3, 4]), ("loss", ["grpo", "gspo"])):
        seen, counts = np.unique(column[key], return_counts=True)
        assert seen.tolist() == values and stats.chisquare(counts).pvalue > 0.01


def test_more_points_keep_the_earlier_ones_and_every_arm_gets_the_same():
    assert draws(5)[:3] == draws(3) != draws(3, seed=1)
    a, b = read_spec(spec(arms=TWO, random={"points": 3, "lr": {"uniform": [0, 1]}})).arms
    assert a.points == b.points and len(a.points) == 3


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("a dry run reached for the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def test_a_dry_run_lists_every_run_and_writes_nothing(project, capsys, no_loading, no_network):
    file = write(project / "s.toml", spec(grid={"lr": [0.1, 0.2]}, warm_start={"steps": 1}, arms=TWO))
    assert main(["sweep", file, "--out", "out", "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 1 + 8 + 1 and lines[-1] == "8 runs of 2 arms, 8 still to do."
    assert sum("b at lr=0.2, seed 1" in line for line in lines) == 1 and not (project / "out").exists()


@pytest.mark.parametrize(
    ("args", "hidden", "expected"),
    [
        ({"data": "absent.jsonl"}, None, "no data file absent.jsonl"),
        ({"mesh": "fsdp=64"}, None, "needs 64 devices"),
        ({"reward": "math_verify"}, "math_verify", "jaxpo[math]"),
        ({"wandb": "project"}, "wandb", "jaxpo[wandb]"),
        ({"data": "tfds:gsm8k"}, "tensorflow_datasets", "jaxpo[tfds]"),
    ],
)
def test_a_dry_run_only_warns_of_what_this_machine_lacks(args, hidden, expected, monkeypatch, caplog, no_network):
    if hidden:
        monkeypatch.setitem(sys.modules, hidden, None)
        expressions.reference.cache_clear()
    planned = jaxpo.sweep(spec(args | {"model": "some/hub-model"}), dry_run=True, quiet=True)
    assert planned.runs.status.tolist() == ["pending"] * 2
    assert [expected in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("args", [{}, {"mesh": "fsdp=64"}, {"model": "some/hub-model"}])
def test_a_dry_run_still_finds_a_wrong_loss(args):
    with pytest.raises(jaxpo.InputError, match="asks for 'advantages'"):
        jaxpo.sweep(spec({"loss": "my.py:misnamed"} | args), dry_run=True)


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=f"{file.parent.name}/{file.stem}", marks=[pytest.mark.slow] * (file.stem == "small"))
        for file in EXPERIMENTS
        if file.stem in ("small", "paper")
    ],
)
def test_every_study_passes_a_dry_run(file, no_network):
    planned = jaxpo.sweep(file, dry_run=True, quiet=True)
    assert len(planned.arms) >= 2 and planned.arms.baseline.notna().any()


def test_a_range_of_seeds_is_their_list():
    ranges = {"seeds": {"first": 3, "count": 2}, "tuning_seeds": {"first": 100, "count": 3}}
    read = read_spec(spec(grid={"lr": [0.1, 0.2]}, **ranges))
    assert read.seeds == (3, 4) and read.tuning_seeds == (100, 101, 102)
