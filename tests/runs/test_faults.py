"""What goes wrong around a run: its disk, its checkpoints, the hub, a model's files, and time."""

import gc
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.runs import checkpoint
from tests import helpers

pytestmark = pytest.mark.integration

TESTS = Path(__file__).parent.parent


def test_a_full_disk_is_named_and_the_run_resumes_to_the_same_bits(tmp_path, rows_file, held_file):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("a small disk needs a mount namespace, which unshare cannot make here")
    options = {"data": str(rows_file), "eval_data": str(held_file), "steps": 5, "save_every": 2}
    (tmp_path / "disk").mkdir()
    # Too small for the record, the tokenizer, and the first three checkpoints of 4 MB; and filled by another program.
    full = ["4k", "16k", "2m", "32m@1", "6m", "32m@3", "10m", "32m@5"]
    script = ["-m", "tests.runs.full_disk", tmp_path / "disk", tmp_path / "run", ",".join([*full, "32m"])]
    command = ["unshare", "-rm", sys.executable, *script, json.dumps(options)]
    result = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert [line[:16] for line in result.stdout.splitlines()] == ["The disk is full"] * len(full), result.stdout
    helpers.assert_same_run(jaxpo.Run(tmp_path / "run"), helpers.train("grpo", out=tmp_path / "unbroken", **options))


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


DAMAGES = {"a flipped bit": flipped, "cut short": lambda content: content[: len(content) // 2], "gone": None}


def damage(file, how):
    file.unlink() if how is None else file.write_bytes(how(file.read_bytes()))


def largest(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_resume_goes_back_past_a_damaged_checkpoint_and_keeps_it(tmp_path, rows_file, caplog, how):
    unbroken = helpers.train("sft", rows_file, tmp_path / "run", steps=4, save_every=2)
    run = shutil.copytree(unbroken.path, tmp_path / "damaged")
    damage(largest(run / "checkpoints/4/params"), DAMAGES[how])
    with pytest.raises(InputError, match=r"checkpoints/4 could not be read.* Repeat the command that trained it"):
        jaxpo.export(run, out=tmp_path / "exported")
    helpers.assert_same_run(helpers.train("sft", rows_file, run, steps=4, save_every=2), unbroken)
    assert "It is now 4.damaged, and the run goes back to step 2" in caplog.text
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "4", "4.damaged"]


def test_a_log_that_was_cut_inside_a_line_stays_readable(tmp_path, rows_file, caplog):
    run = helpers.train("sft", rows_file, tmp_path / "run", steps=2)
    damage(run.path / "metrics.jsonl", lambda content: content[:-20])
    assert list(helpers.train("sft", rows_file, run.path, steps=3).curve("loss")) == [1, 3]
    assert "its lost lines stay lost" in caplog.text


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path, rows_file):
    run = helpers.train("sft", rows_file, tmp_path / "run", steps=4, save_every=2)
    for step in (2, 4):
        damage(largest(run.path / f"checkpoints/{step}/optimizer"), flipped)
    with pytest.raises(InputError, match=r"4 could not be read.*2 could not be read.*There is no earlier one"):
        helpers.train("sft", rows_file, run.path, steps=5)
    assert checkpoint.saved_steps(run.path) == [2, 4] and list(run.curve("loss")) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("how", DAMAGES)
def test_damage_to_any_file_of_a_checkpoint_changes_no_result(tmp_path, rows_file, how):
    options = helpers.GRPO | {"save_every": 1, "window": 2}
    run = helpers.train("pipo", rows_file, tmp_path / "run", steps=2, **options)
    shutil.copytree(run.path, tmp_path / "whole")
    unbroken = helpers.train("pipo", rows_file, tmp_path / "unbroken", steps=3, **options)
    files = [file for file in sorted((run.path / "checkpoints/2").rglob("*")) if file.is_file() and file.read_bytes()]
    assert len(files) > 15
    for file in files:
        shutil.rmtree(run.path)
        shutil.copytree(tmp_path / "whole", run.path)
        damage(file, DAMAGES[how])
        helpers.assert_same_run(helpers.train("pipo", rows_file, run.path, steps=3, **options), unbroken)
    print(f"{len(files)} files")


@pytest.fixture
def offline(tmp_path):
    """Runs the command with a hub that refuses every connection."""

    def command(*words, **environment):
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{unheard.getsockname()[1]}"} | environment
        words = [sys.executable, "-m", "jaxpo", *words]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield command


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("some/model", "sums", "some/model is not a folder, and the hub"),
        pytest.param("tiny", "hf:some/rows", "hf:some/rows@train cannot be read", marks=pytest.mark.slow),
    ],
)
def test_an_unreachable_hub_is_named_and_nothing_is_written(offline, tmp_path, model, data, message):
    result = offline("train", "sft", "--model", model, "--data", data, "--out", "run", HF_HOME=str(tmp_path / "hub"))
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_model_that_was_downloaded_needs_no_hub(offline, smol):
    jaxpo.setup(jaxpo.methods.sft(), model=helpers.SMOL, data="sums").tokenizer  # noqa: B018
    result = offline("data", "sums", "--model", helpers.SMOL, "--chat")
    assert result.returncode == 0 and "<|im_start|>" in result.stdout


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_models_pickles_and_code_are_never_run(tmp_path, rows_file):
    model = jaxpo.export(helpers.train("sft", rows_file, tmp_path / "run", steps=0), out=tmp_path / "model")
    sprung = tmp_path / "sprung"
    (model / "jaxpo_tokenizer.json").unlink()  # so that transformers opens it
    (model / "own.py").write_text(f"open({str(sprung)!r}, 'w')\n")
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))

    def name_own_code(file, classes):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))

    name_own_code(model / "tokenizer_config.json", {"AutoTokenizer": ["own.Words"] * 2})
    assert 1 in helpers.train("sft", rows_file, tmp_path / "next", model=model, steps=1).curve("loss")
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        helpers.train("sft", rows_file, tmp_path / "refused", model=model, steps=1)
    name_own_code(model / "config.json", {"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(InputError, match="sets auto_map"):
        helpers.train("sft", rows_file, tmp_path / "refused", model=model, steps=1)
    assert not sprung.exists()


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="memory is read from /proc")
@pytest.mark.computes
def test_5000_steps_hold_steady_memory_and_compile_nothing_after_warming_up(tmp_path):
    compiled, seen = [], {}

    def listener(event, seconds, fun_name=None, **_):
        compiled.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    def reward(completion_ids, episode):
        if episode.id[0] % 500 == 1 and episode.id[0] not in seen:
            gc.collect()
            megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
            seen[episode.id[0]] = megabytes, len(jax.live_arrays()), len(compiled)
        return helpers.high_bytes(completion_ids)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        options = {"steps": 5000, "eval_every": 250, "eval_size": 8, "test_data": "none", "lr": 1e-5, "reward": reward}
        run = helpers.train("grpo", "sums", tmp_path / "run", **options)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    print(seen)
    assert list(run.curve("loss")) == list(range(1, 5001))
    assert compiled[seen[501][2] :] == [] and seen[4501][1] == seen[501][1] and seen[4501][0] < seen[501][0] + 50
