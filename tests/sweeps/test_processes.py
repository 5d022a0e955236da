"""Sweeps in several processes, and sweeps that are killed."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest

import jaxpo
from jaxpo.sweeps.local import Share, Workers, divide
from tests import helpers
from tests.sweeps.specs import spec, untimed, wait_for, write


def test_each_worker_gets_its_own_accelerators_and_cores():
    shares = divide(2, "gpu", 4, [0, 1, 2, 3, 4], {"CUDA_VISIBLE_DEVICES": "1,3,5,7"})
    assert shares == [({"CUDA_VISIBLE_DEVICES": "1,3"}, (0, 1)), ({"CUDA_VISIBLE_DEVICES": "5,7"}, (2, 3))]
    chips = [share.environment for share in divide(4, "tpu", 4, [0], {})]
    assert [own["TPU_VISIBLE_CHIPS"] for own in chips] == ["0", "1", "2", "3"]
    assert len({own["TPU_MESH_CONTROLLER_PORT"] for own in chips}) == 4
    assert divide(3, "cpu", 1, [0, 1], {}) == [({}, ())] * 3


@pytest.mark.parametrize("workers", [3, 8])
def test_workers_that_would_share_or_waste_a_gpu_are_refused(workers):
    with pytest.raises(jaxpo.InputError, match="must divide the 4 GPU devices"):
        divide(workers, "gpu", 4, [0, 1], {})


def start(file, out, *flags):
    return subprocess.Popen([sys.executable, "-m", "jaxpo", "sweep", file, "--out", out, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--workers", "2")], ids=["one", "two"])
def test_a_killed_sweep_run_again_gives_the_unbroken_results(project, flags):
    arms = {"grpo": {}, "sft": {"method": "sft", "without": ["group_size"]}}
    warm = {"steps": 4, "batch_size": 2, "save_every": 1}
    table = spec({"steps": 4, "save_every": 1}, warm_start=warm, arms=arms, grid={"lr": [1e-3, 1e-2]}, tuning_seeds=[9])
    file, out = write(project / "s.toml", table), project / "killed"
    unbroken = jaxpo.sweep(file, out="unbroken", quiet=True)
    # In the warm start, among the tuning runs, and after the choice.
    for moment in ("warm_starts/*/checkpoints/2", "runs/sft-*-seed9/checkpoints/1", "runs/*-seed1/checkpoints/2*"):
        process = start(file, str(out), *flags)
        wait_for(lambda: any(out.glob(moment)), process)  # noqa: B023
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "finished" in set(jaxpo.Results(out).runs.status) != {"finished"}
    assert start(file, str(out), *flags).wait() == 0
    resumed = jaxpo.Results(out)
    assert (
        untimed(resumed) == untimed(unbroken)
        and (out / "table.md").read_text() == (unbroken.path / "table.md").read_text()
    )
    for name in resumed.runs.run:
        helpers.assert_same_run(jaxpo.Run(out / name), jaxpo.Run(unbroken.path / name))


@pytest.mark.slow
def test_workers_outlast_an_error_and_a_crash_and_take_functions_from_python():
    def negated(logp, advantage):
        return logp * advantage

    arms = {fate: {"reward.fate": fate} for fate in ("dies", "raises", "lives")} | {"object": {"loss": negated}}
    table = spec({"reward": "my.py:fragile"}, arms=arms, seeds=[0])
    results = jaxpo.sweep(table, out="out", workers=2, quiet=True)
    assert results.runs.status.tolist() == ["failed", "failed", "finished", "finished"]
    assert "ended by SIGKILL" in results.runs.error[0] and "the grader is down" in results.runs.error[1]
    here = jaxpo.sweep(table | {"arms": {name: arms[name] for name in ("lives", "object")}}, out="here", quiet=True)
    for name in here.runs.run:
        helpers.assert_same_run(jaxpo.Run(results.path / name), jaxpo.Run(here.path / name))


def forks_and_lingers(job):
    child = multiprocessing.Process(target=time.sleep, args=(0,))
    child.start(), child.join()
    threading.Thread(target=time.sleep, args=(3600,), daemon=False).start()
    job.note.write_text(f"{os.getpid()} {child.exitcode}")


@pytest.mark.slow
def test_a_worker_may_fork_is_replaced_if_it_dies_while_idle_and_ends_despite_a_thread(tmp_path):
    job = types.SimpleNamespace(name="job", note=tmp_path / "note")
    with contextlib.closing(Workers({"job": job}, 1, [Share({})])) as workers:
        workers.check([job], forks_and_lingers)
        first, status = job.note.read_text().split()
        os.kill(int(first), signal.SIGKILL)
        time.sleep(2)
        workers.check([job], forks_and_lingers)
        second = job.note.read_text().split()[0]
    assert status == "0" and second != first and not Path("/proc", second).exists()


@pytest.mark.slow
def test_a_worker_finds_a_mistake_before_anything_is_written(project):
    with pytest.raises(jaxpo.InputError, match="asks for 'advantages'"):
        jaxpo.sweep(spec({"loss": "my.py:misnamed"}), out="out", workers=2)
    assert not (project / "out").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores, on Linux")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_workers_have_their_own_cores_and_end_with_the_sweep(project, sent, status):
    file = write(project / "s.toml", spec({"reward": "my.py:fragile", "reward.fate": "waits"}))
    process = start(file, "out", "--workers", "2")
    wait_for(lambda: len(list(project.glob("waiting-*"))) == 2, process)
    time.sleep(0.2)
    assert len({path.read_text() for path in project.glob("waiting-*")}) == 2
    process.send_signal(sent)
    assert process.wait() == status

    def is_running(path):
        try:
            return "zombie" not in Path(f"/proc/{path.name.removeprefix('waiting-')}/status").read_text()
        except OSError:
            return False

    wait_for(lambda: not any(map(is_running, project.glob("waiting-*"))))
