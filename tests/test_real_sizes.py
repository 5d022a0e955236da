"""Qwen3-1.7B's widths and vocabulary with random weights, whose largest array is 1.24 GB. One test takes 10 GB."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open

import jaxpo
from benchmarks.accelerator import workload
from benchmarks.accelerator.models import write_random_model
from jaxpo.runs import checkpoint
from tests import helpers

pytestmark = pytest.mark.slow

QWEN = workload.MODELS["Qwen3-1.7B"]
EMBEDDING_GB, FILE_GB, PYTHON_GB = 1.25, 2.0, 0.8
GRPO = {"reward": f"{workload.__file__}:odd_share", "batch_size": 1, "group_size": 4, "max_new_tokens": 4, "lr": 1e-4}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep tens of gigabytes


def start(*words, **settings):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, **settings)


def peak_gb(*words):
    """Of a command that must succeed. It is started by a small process, because a child inherits its parent's peak."""
    measure = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    process = start("-c", measure, sys.executable, *words, stdout=subprocess.PIPE, text=True)
    output = process.communicate()[0]
    assert process.returncode == 0
    peak = int(output.split()[-1]) * 1024 / 1e9
    print(f"jaxpo {words[2]}: {peak:.2f} GB")
    return peak


def checksums(run, step):
    return json.loads((run / f"checkpoints/{step}/state/metadata").read_text())["checksums"]


def tensor(model, name):
    file = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]
    with safe_open(model / file, framework="numpy") as opened:
        return opened.get_tensor(name).astype(np.float32)


def loss_in_transformers(exported):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(exported), []
    for row in helpers.ROWS:
        prompt, completion = list(row["prompt"].encode()), [*row["completion"].encode(), model.config.eos_token_id]
        with torch.no_grad():
            logp = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        losses += (-logp[range(len(completion)), completion]).tolist()
    return np.mean(losses)


def test_a_run_is_killed_while_saving_then_resumes_evaluates_and_exports(folder, rows_file):
    write_random_model(folder / "model", QWEN | {"num_hidden_layers": 3})
    options = GRPO | {"model": folder / "model", "data": rows_file, "steps": 2, "save_every": 1, "keep_checkpoints": 1}
    train = ["-m", "jaxpo", "train", "grpo", *helpers.flags(options), "--out"]
    unbroken, killed = folder / "unbroken", folder / "killed"
    peak_gb(*train, unbroken)
    expected = checksums(unbroken, 2)
    shutil.rmtree(unbroken / "checkpoints")

    process = start(*train, killed)
    while process.poll() is None and not list(killed.glob("checkpoints/2.*/*/ocdbt.process_0/d/*")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL and checkpoint.saved_steps(killed) == [1]
    assert checksums(killed, 1) != expected
    peak_gb(*train, killed)
    assert checksums(killed, 2) == expected
    assert helpers.untimed(jaxpo.Run(killed)) == helpers.untimed(jaxpo.Run(unbroken))

    evaluate = ["-m", "jaxpo", "eval", "--model", killed, "--data", rows_file, "--dtype", "float32"]
    loss = json.loads(start(*evaluate, stdout=subprocess.PIPE).communicate()[0])["loss"]
    assert peak_gb("-m", "jaxpo", "export", killed, "--out", folder / "exported") < FILE_GB + PYTHON_GB
    assert loss == pytest.approx(loss_in_transformers(folder / "exported"), rel=1e-4)


def test_loading_and_exporting_all_the_layers_hold_about_one_file_on_the_host(folder, rows_file):
    write_random_model(model := folder / "model", QWEN)
    weights_gb = sum(file.stat().st_size for file in model.glob("*.safetensors")) / 1e9
    # On a CPU the device's memory is the host's, so the loaded weights count too.
    options = {"model": model, "data": rows_file, "dtype": "bfloat16", "lora_rank": 4, "out": folder / "run"}
    options |= {"batch_size": 1, "lr": 1e-2}
    train = ["-m", "jaxpo", "train", "sft", *helpers.flags(options)]
    assert peak_gb(*train, "--steps", 0) < weights_gb + EMBEDDING_GB + PYTHON_GB
    peak_gb(*train, "--steps", 1)

    export = ["-m", "jaxpo", "export", folder / "run", "--out"]
    assert peak_gb(*export, folder / "merged") < FILE_GB + EMBEDDING_GB + PYTHON_GB < 2 * weights_gb
    peak_gb(*export, folder / "adapter", "--adapter")
    name = "model.layers.27.mlp.down_proj"
    with safe_open(folder / "adapter/adapter_model.safetensors", framework="numpy") as adapter:
        a, b = (adapter.get_tensor(f"base_model.model.{name}.lora_{letter}.weight").astype(float) for letter in "AB")
    change = tensor(folder / "merged", f"{name}.weight") - tensor(model, f"{name}.weight")
    assert np.abs(change).max() > 1e-4
    np.testing.assert_allclose(change, 2 * b @ a, atol=1e-7)
