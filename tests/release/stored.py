"""Writes the archive of a new format version: `python -m tests.release.stored`. An earlier one is never rewritten."""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxpo
from jaxpo import codec
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.config import tiny_settings
from jaxpo.runs import checkpoint, folder
from jaxpo.runs.record import FORMAT_VERSION
from tests import helpers

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SHARED = {"model": "model", "data": "rows.jsonl", "dtype": "float32", "mesh": "data=1", "batch_size": 2, "lr": 0.01}
REWARD = "def high(completion_ids):\n    return sum(i > 127 for i in completion_ids) / len(completion_ids)\n"
ONLINE = {"reward": "reward.py:high", "group_size": 4, "max_new_tokens": 8}
RUNS = {
    "sft": {"method": "sft", "eval_data": "rows.jsonl"},
    "pipo": {"method": "pipo", "base": "ppo", "window": 2, "lora_rank": 2} | ONLINE,
}
SWEEP = """\
method = "sft"
seeds = [0, 1]
warm_start = { steps = 1, batch_size = 2 }
arms.slow = { lr = 0.001 }
arms.fast = { lr = 0.01 }

[args]
model = "model"
data = "rows.jsonl"
test_data = "rows.jsonl"
dtype = "float32"
mesh = "data=1"
batch_size = 2
steps = 2
"""


def train(options, out, steps):
    options = dict(options)
    return jaxpo.train(options.pop("method"), out=out, steps=steps, quiet=True, **options)


def contents(run):
    """What the newest checkpoint holds, as JSON."""
    step = checkpoint.saved_steps(run.path)[-1]
    slots, arrays = codec.encode(checkpoint.restore_slots(run.path, step, make_mesh({})))
    weights = {"weights": jax.tree.leaves(helpers.weights_of(run)), "slots": list(arrays.values())}
    sums = {name: [float(np.abs(np.float64(array)).sum()) for array in own] for name, own in weights.items()}
    return sums | {"classes": sorted({word for word in json.dumps(slots).split('"') if word.startswith("jaxpo:")})}


def write_model():
    from jaxpo.data.tokenizers import ByteTokenizer
    from jaxpo.models.architecture import Architecture
    from jaxpo.models.families import read_config
    from jaxpo.models.weights import write_weights

    (model := Path("model")).mkdir()
    settings = tiny_settings(ByteTokenizer.vocab_size) | SHAPE
    (model / "config.json").write_text(json.dumps(settings))
    ByteTokenizer().save(model)
    architecture = Architecture(read_config(settings, "model"), "float32", make_mesh({}), (256,))
    write_weights(model, architecture.random_params(jax.random.key(0)), architecture.config, "float32")


def write_folders():
    write_model()
    helpers.write_rows(Path("rows.jsonl"), helpers.ROWS)
    Path("reward.py").write_text(REWARD)
    Path("sweep.toml").write_text(SWEEP)
    jaxpo.sweep("sweep.toml", out="sweep", quiet=True)
    expected = {}
    for name, options in RUNS.items():
        run, longer = train(SHARED | options, name, 3), train(SHARED | options, "longer", 5)
        expected[name] = {"options": SHARED | options, "contents": contents(run), "metrics": helpers.untimed(longer)}
        shutil.rmtree("longer")
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def kept(member):
    """Without what is written afresh from the rest."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if Path(member.name).name in (folder.REPORT, folder.TENSORBOARD, "__pycache__") else member


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"format{FORMAT_VERSION}.tar.xz")
    assert not archive.exists(), f"{archive.name} is kept as it is."
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        write_folders()
        with tarfile.open(archive, "x:xz") as file:
            file.add(".", filter=kept)
