"""Two processes train as one does, and stop, die and resume without losing anything."""

import signal
import subprocess
import sys

import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.devices.hosts import Cluster
from jaxpo.methods.recipes import RECIPES
from jaxpo.runs import agreement, checkpoint
from tests import cluster, helpers

ROWS = [row | pair | {"note": "A note."} for row, pair in zip(helpers.ROWS, helpers.PAIRS, strict=True)]
# Adam would turn rounding in a gradient near 0 into a whole step.
SHARED = {"model": "tiny", "dtype": "float32", "batch_size": 4, "optimizer": "sgd", "lr": 0.05, "steps": 4}
SAMPLED = {"group_size": 4, "max_new_tokens": 8}
ONLINE = SAMPLED | {"reward": "tests/cluster.py:noted"}
METHODS = {
    "grpo": ONLINE | {"kl": 0.1},
    "dpo": {"reference_cache": "none"},
    "sft": {},
    "kto": {},
    "reward": {},
    "rft": ONLINE,
    "ppo": ONLINE | {"lora_rank": 2},
    "dapo": ONLINE,
    "pipo": ONLINE | {"window": 2},
    "tapr": SAMPLED | {"env": "tests/worlds.py:echo"},
    "rail": ONLINE | {"counts": 2},
    "pats": SAMPLED | {"env": "tests/worlds.py:fussy"},
    "pats_sft": {"env": "tests/worlds.py:echo"},
    "harness": {"env": "tests/worlds.py:echo", "group_size": 4, "entropy": 0.01} | helpers.ENGINEERING,
    "robustness": {"env": "notes", "env.calls": "bare", "harden": "dpo", "tries": 2, "max_new_tokens": 8},
    "distill": SAMPLED | {"teacher": "tiny"},
    "rrpo": SAMPLED | {"projection_steps": 5, "control": "shuffled"},
    "grape": SAMPLED | {"rubric": "tests/rubric.toml", "judge": "tests/helpers.py:judge"},
}


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(cluster.ROOT)
    data = helpers.write_rows(tmp_path / "rows.jsonl", ROWS)
    return SHARED | {"data": data, "out": tmp_path / "run"}


def alone(method, options):
    return jaxpo.train(method, **options | {"mesh": "data=1", "quiet": True})


def assert_close_runs(found, expected):
    lines, expected_lines = helpers.untimed(found), helpers.untimed(expected)
    helpers.assert_close(lines, expected_lines, atol=2e-4, rtol=2e-3)
    assert [sample["completion"] for sample in found.samples] == [sample["completion"] for sample in expected.samples]
    helpers.assert_close(helpers.weights_of(found), helpers.weights_of(expected), atol=2e-5)


def marked(name):
    return pytest.param(name, marks=pytest.mark.integration if name == "grpo" else pytest.mark.slow)


@pytest.mark.parametrize("method", list(map(marked, METHODS)))
def test_two_hosts_train_and_resume_as_one_does_and_one_carries_on(tmp_path, options, method):
    (held := tmp_path / "held.jsonl").write_text(options["data"].read_text().replace("+", "&"))
    options |= METHODS[method] | ({"eval_data": held} if method in ("grpo", "dpo") else {})
    output = cluster.train(tmp_path, method, options | {"steps": 2}, environment={"NOTES": str(tmp_path)})
    assert "on 2 hosts" in output[0] and "Starting" not in output[1]
    if method == "grpo":
        first, second = ((tmp_path / host).read_text().split() for host in "01")
        assert len(first) + len(second) == 2 * 16 + 2 * len(ROWS) and abs(len(first) - len(second)) <= 2
    cluster.train(tmp_path, method, options | {"steps": 3})
    for steps in (2, 3, 4):
        expected = alone(method, options | {"steps": steps, "out": tmp_path / "alone"})
    found = alone(method, options)
    assert_close_runs(found, expected)
    assert method == "distill" or min(found.curve("grad_norm").values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"mesh": "fsdp=2,tensor=2", "sampler_devices": 4}])
def test_two_hosts_sample_a_step_ahead_and_resume_as_one_does(tmp_path, options, more):
    options |= METHODS["grpo"] | {"importance_cap": 2, "sampler_devices": 2, "save_every": 1} | more
    for steps in (2, 4):
        cluster.train(tmp_path, "grpo", options | {"steps": steps}, devices=options["sampler_devices"])
    expected = alone("grpo", options | {"out": tmp_path / "alone", "sampler_devices": 1})
    assert_close_runs(jaxpo.Run(options["out"]), expected)


@pytest.mark.slow
def test_a_mesh_of_three_axes_spans_two_hosts(tmp_path, options):
    options |= METHODS["grpo"]
    cluster.train(tmp_path, "grpo", options | {"mesh": "data=2,fsdp=2,tensor=2"}, devices=4)
    assert_close_runs(jaxpo.Run(options["out"]), alone("grpo", options | {"out": tmp_path / "alone"}))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "victim"), [("grpo", 1), ("dpo", 0)])
def test_when_a_host_is_killed_the_other_exits_and_the_run_resumes_bit_for_bit(tmp_path, options, method, victim):
    options |= METHODS[method] | {"steps": 40, "save_every": 4, "optimizer": "adamw", "lr": 1e-3}
    out = options["out"]
    with cluster.Hosts(tmp_path, method, options) as hosts:
        hosts.wait_for(lambda: any(out.glob("checkpoints/8*")))  # in the middle of a save
        hosts.processes[victim].kill()
        assert 0 not in hosts.wait(90)
    assert 4 <= checkpoint.saved_steps(out)[-1] < 40
    cluster.train(tmp_path, method, options)
    cluster.train(tmp_path, method, options | {"out": tmp_path / "unbroken"})
    helpers.assert_same_run(jaxpo.Run(out), jaxpo.Run(tmp_path / "unbroken"))


@pytest.mark.integration
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_sigterm_to_any_host_saves_the_step_and_ends_them_all(tmp_path, options, count):
    run = jaxpo.Run(options["out"])
    with cluster.Hosts(tmp_path, "sft", options | {"steps": 10**6, "save_every": 10**6}, count) as hosts:
        hosts.wait_for(lambda: len(run.metrics) > 2)
        hosts.processes[-1].terminate()
        assert hosts.wait() == [-signal.SIGTERM] * count, hosts.output
    assert checkpoint.saved_steps(run.path) == [max(run.curve("loss"))]
    assert "Stopped after saving" in hosts.output[0] and run.report.exists()


def test_a_process_that_a_reward_forks_can_still_be_terminated():
    script = """
import multiprocessing, time
from jaxpo.devices.signals import deferred_termination

def waits():
    started.set()
    time.sleep(60)

forking = multiprocessing.get_context("fork")
with deferred_termination():
    started, child = forking.Event(), forking.Process(target=waits)
    child.start(), started.wait(), child.terminate(), child.join()
print(child.exitcode)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [str(-signal.SIGTERM)]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({1: {"lr": 0.5}}, "Hosts 0 and 1 differ in --lr"),
        ({1: {"data": "missing.jsonl"}}, "missing.jsonl"),
        ({host: {"reward": "tests/cluster.py:fails_on_the_second_host"} for host in (0, 1)}, "(on host 1)"),
    ],
    ids=["flags", "file", "reward"],
)
def test_a_fault_on_one_host_is_named_on_all(tmp_path, options, changes, message):
    with cluster.Hosts(tmp_path, "grpo", options | ONLINE, changes=changes) as hosts:
        assert hosts.wait() == [2, 2], hosts.output
    assert all(message in text for text in hosts.output), hosts.output


@pytest.mark.slow
def test_hosts_with_unequal_devices_are_refused(tmp_path, options):
    with cluster.Hosts(tmp_path, "grpo", options | ONLINE, devices=(1, 2)) as hosts:
        assert hosts.wait() == [2, 2], hosts.output
    assert all("host 0 has 1, host 1 has 2" in text for text in hosts.output), hosts.output


def test_hosts_with_other_code_or_other_models_are_refused():
    ours = agreement.shared_by_hosts({"host_id": 0}, {}, {"the source of mine": "a"}, {"the model judge": "b"})
    same = agreement.shared_by_hosts({"host_id": 1}, {}, {"the source of mine": "a"}, {"the model judge": "b"})
    other = agreement.shared_by_hosts({"host_id": 1}, {}, {"the source of mine": "c"}, {"the model judge": "d"})
    agreement.require_same([ours, same])
    with pytest.raises(InputError, match="Hosts 0 and 1 differ in the source of mine, the content of the model judge"):
        agreement.require_same([ours, other])


@pytest.mark.slow
def test_scoring_that_sigterm_disturbed_is_repeated_before_the_step_is_saved(tmp_path, options):
    options |= ONLINE | {"reward": "tests/cluster.py:is_cut_short", "out": tmp_path / "run"}
    with cluster.Hosts(tmp_path, "grpo", options, count=1, environment={"NOTES": str(tmp_path / "note")}) as hosts:
        assert hosts.wait() == [-signal.SIGTERM], hosts.output
    assert jaxpo.Run(tmp_path / "run").curve("reward") == {1: 1.0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hosts": 2}, "go together"),
        ({"host_id": 0, "coordinator": "127.0.0.1:1"}, "go together"),
        ({"hosts": 2, "host_id": 2, "coordinator": "127.0.0.1:1"}, "from 0 to 1"),
        ({"hosts": 2, "host_id": 1, "coordinator": "127.0.0.1"}, "ADDRESS:PORT"),
    ],
)
def test_bad_flags_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Cluster(**given)


SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
POD = {"TPU_ML_PLATFORM": "JAX", "JAX_PLATFORMS": "", "TPU_WORKER_HOSTNAMES": "a,b"}


@pytest.mark.parametrize(
    ("environment", "settings"),
    [
        ({}, None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1"}, {"cluster_detection_method": "slurm"}),
        (
            SLURM | {"SLURM_STEP_NUM_NODES": "4", "CUDA_VISIBLE_DEVICES": "0,1"},
            {"cluster_detection_method": "slurm", "local_device_ids": [0, 1]},
        ),
        (
            SLURM | {"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "2,3"},
            {"cluster_detection_method": "slurm", "local_device_ids": [0, 1]},
        ),
        (POD, {}),
        (POD | {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        (POD | {"JAX_PLATFORMS": "cpu"}, None),
    ],
)
def test_a_pod_or_slurm_is_found_from_the_environment_alone(monkeypatch, environment, settings):
    monkeypatch.setattr("os.environ", environment)
    assert Cluster().settings() == settings and Cluster(hosts=1).settings() is None


def test_every_method_is_tried_on_two_hosts():
    # The first three are grpo's slots, and the last has a test of its own.
    assert set(RECIPES) - set(METHODS) == {"rloo", "drgrpo", "gspo", "clip_cov", "kl_cov", "reguide"}
