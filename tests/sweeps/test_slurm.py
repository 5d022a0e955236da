"""Sweeps and `srun` on a real Slurm of one node, which these tests start on loopback: slurmctld, slurmd and munge."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import jaxpo
from tests import helpers
from tests.cluster import free_port
from tests.sweeps.specs import spec, wait_for, write

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(
        not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0,
        reason="needs root, and Debian's slurmctld, slurmd, slurm-client and munge",
    ),
]
SLURM = {"time": 10, "partition": "main", "cpus_per_task": 1}


def slurm_says(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        home, host = Path(name), socket.gethostname().partition(".")[0]
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={getpass.getuser()}
AuthInfo=socket={home}/munge
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes={host} Default=YES State=UP
""")
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        daemons = [subprocess.Popen(["munged", "-F", "--force", *(f"--{k}={home / v}" for k, v in files.items())])]
        try:
            wait_for((home / "munge").exists, daemons[0])
            daemons += [subprocess.Popen([program, "-D"]) for program in ("slurmctld", "slurmd")]
            wait_for(lambda: slurm_says("sinfo", "--noheader", "--format=%T") == ["idle"], daemons[-1])
            yield
        finally:
            slurm_says("scancel", "--me")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_runs_on_slurm_equal_those_here_and_failures_are_recorded(project):
    arms = {fate: {"reward.fate": fate} for fate in ("lives", "raises", "dies")}
    table = spec(
        {"reward": "my.py:fragile"}, arms=arms, warm_start={"steps": 1, "batch_size": 2}, seeds=[0], slurm=SLURM
    )
    results = jaxpo.sweep(table, out="out", slurm=True, quiet=True)
    assert results.runs.status.tolist() == ["finished", "failed", "failed"]
    assert "the grader is down" in results.runs.error[1] and "ended before this run did" in results.runs.error[2]
    assert len(list((project / "out/slurm").glob("*_log.out"))) == 1 + 3
    here = jaxpo.sweep(table | {"arms": {"lives": arms["lives"]}}, out="here", quiet=True)
    helpers.assert_same_run(jaxpo.Run(results.path / here.runs.run[0]), jaxpo.Run(here.path / here.runs.run[0]))


def test_slurms_refusal_is_passed_on():
    with pytest.raises(jaxpo.InputError, match=r"Slurm refused the jobs: .*partition"):
        jaxpo.sweep(spec(slurm=SLURM | {"partition": "absent"}), out="out", slurm=True, quiet=True)


def waiting_sweep(project):
    file = write(project / "s.toml", spec({"reward": "my.py:fragile", "reward.fate": "waits"}, slurm=SLURM))
    process = subprocess.Popen(
        [sys.executable, "-m", "jaxpo", "sweep", file, "--out", "out", "--slurm", "--workers", "1"]
    )
    wait_for(lambda: any(project.glob("waiting-*")), process)
    return process


def test_a_job_that_is_warned_of_its_end_is_queued_again_and_finishes(project):
    process = waiting_sweep(project)
    (job,) = slurm_says("squeue", "--noheader", "--format=%i")
    slurm_says("scancel", "--signal=USR2", job)
    wait_for(lambda: slurm_says("squeue", "--noheader", "--format=%T") == ["PENDING"], process)
    (project / "go").touch()
    slurm_says("scontrol", "update", f"jobid={job}", "StartTime=now")  # Slurm would hold it for two minutes
    assert process.wait() == 0 and jaxpo.Results("out").runs.status.tolist() == ["finished"] * 2


def test_an_interrupted_sweep_cancels_its_jobs(project):
    process = waiting_sweep(project)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    wait_for(lambda: not slurm_says("squeue", "--noheader"))


def test_the_tasks_of_one_srun_find_each_other_and_train_as_one(tmp_path, rows_file):
    options = {"model": "tiny", "data": rows_file, "dtype": "float32", "steps": 2, "optimizer": "sgd", "lr": 0.1}
    loopback = dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), f"127.0.0.1:{free_port()}")
    command = [sys.executable, "-m", "jaxpo", "train", "sft", *helpers.flags(options | {"out": tmp_path / "run"})]
    environment = os.environ | loopback | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(["srun", "--ntasks=2", *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("on 2 hosts") == 1, done.stderr
    alone = jaxpo.train("sft", out=tmp_path / "alone", mesh="data=1", **options)
    helpers.assert_close(helpers.weights_of(jaxpo.Run(tmp_path / "run")), helpers.weights_of(alone))
