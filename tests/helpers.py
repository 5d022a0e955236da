"""Small models, data and runs. Tests keep to a few shapes, because compiling is most of their time."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpo
from jaxpo.context.pretrained import open_pretrained, trained_params
from jaxpo.data.sources import Task
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture, Model
from jaxpo.models.config import DecoderConfig
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.runs import checkpoint
from jaxpo.training import forward, step

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUBE = {"data": 2, "fsdp": 2, "tensor": 2}
SMALL = DecoderConfig(100, 32, 48, 2, 4, 2, 8, tie_word_embeddings=True)
# For transformers: nothing is at its default, or follows from the rest.
UNUSUAL_SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-2,
    "rope_theta": 50.0,
    "initializer_range": 0.2,
}
ROWS = [
    {"prompt": f"{a}+{b}=", "completion": str(a + b), "answer": str(a + b), "weight": a / 10}
    for a, b in [(1, 2), (30, 4), (5, 66), (17, 18), (9, 9)]
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["answer"], "rejected": row["answer"] + "x", "value": 1} for row in ROWS
]
HELD = [row | {"prompt": row["prompt"].replace("+", "&")} for row in ROWS]
HELD_PAIRS = [row | {"prompt": row["prompt"].replace("+", "&")} for row in PAIRS]
ONE_DEVICE = {"model": "tiny", "dtype": "float32", "mesh": "data=1", "quiet": True, "batch_size": 2, "lr": 1e-3}


def high_bytes(completion_ids):
    """Varies within a group even for a random model."""
    return sum(i > 127 for i in completion_ids) / len(completion_ids)


def judge(completion_ids):
    """Its score and its confidence both vary."""
    return high_bytes(completion_ids), completion_ids[0] / 262


GRPO = {"reward": high_bytes, "group_size": 4, "max_new_tokens": 8}
ENGINEERING = {"action_tokens": 8, "packet_tokens": 64, "max_new_tokens": 128, "cold_start": 2, "cold_start_updates": 1}


def public_data(name):
    if not (path := Path(os.environ.get("JAXPO_TEST_DATA", "/nonexistent"), name)).exists():
        pytest.skip(f"JAXPO_TEST_DATA does not name a folder with {name}")
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(method, data, out, **options):
    return jaxpo.train(method, data=data, out=out, **(ONE_DEVICE | (GRPO if method == "grpo" else {}) | options))


def setup(method, data, **options):
    return jaxpo.setup(method, data=data, **{k: v for k, v in ONE_DEVICE.items() if k != "quiet"} | options)


def drive(method, data, steps=1, **options):
    """A loop of the user's own: the last state, and each step's episodes and metrics."""
    ctx = setup(method, data, **options)
    state, history = method.init(ctx), []
    for number in range(1, steps + 1):
        now = ctx.at(number)
        state, episodes, metrics = method.step(state, now.tasks, now)
        history.append((episodes, metrics))
    return state, history


def scores_by(reward, answered, data):
    """A reward's score of each prompt and completion."""
    episodes = [
        Episode((0, n), Task({"prompt": prompt}, "test", n), (Turn((0,), (0,), text),))
        for n, (prompt, text) in enumerate(answered)
    ]
    return [e.reward for e in jaxpo.methods.rewards(reward).step(None, episodes, setup(jaxpo.methods.sft(), data))[1]]


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def killed_and_unbroken(tmp_path, method, options, kills, seed):
    def start(out):
        command = [sys.executable, "-m", "jaxpo", "train", method, *flags(options), "--out", str(out)]
        return subprocess.Popen(command, cwd=Path(__file__).parent.parent)

    assert start(tmp_path / "unbroken").wait() == 0
    out, rng, killed = tmp_path / "killed", random.Random(seed), 0
    for attempt in range(kills):
        saved = set(out.glob("checkpoints/*"))
        process = start(out)
        # As a save begins, or at a random moment after that.
        while process.poll() is None and set(out.glob("checkpoints/*")) <= saved:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.6) if attempt % 2 else rng.uniform(0, 0.02))
        process.kill()
        killed += process.wait() == -signal.SIGKILL
    assert killed >= 2
    assert start(out).wait() == 0
    assert (out / "report.html").exists()
    return jaxpo.Run(out), jaxpo.Run(tmp_path / "unbroken")


def small_model(mesh=None, dtype="float32", stop_ids=(2,), config=SMALL, scale=8.0, **fields):
    """Random weights, large enough that attention and the output are far from uniform."""
    architecture = Architecture(config, dtype, make_mesh(mesh or {}), stop_ids, **fields)
    rng = np.random.default_rng(0)

    def weight(leaf):
        values = rng.normal(size=leaf.shape).astype(np.float32)
        is_norm = leaf.shape in ((config.hidden_size,), (config.num_hidden_layers, config.hidden_size))
        return jax.device_put(1 + 0.1 * values if is_norm else 0.02 * scale * values, leaf.sharding)

    return Model(architecture, jax.tree.map(weight, architecture.abstract_params()))


def like_cudnn(query, key, value, bias=None, mask=None, q_seqlen=None, kv_seqlen=None, *, mask_type, **settings):
    """JAX's binding of cuDNN's attention, with its own checks of the operands."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    layout, scale = settings.get("qkv_layout", "BTNH"), settings.get("scale", 1.0)
    assert mask_type == cudnn.MaskType.PADDING and bias is None and settings.get("sliding_window_length") is None
    assert query.dtype == key.dtype == value.dtype
    halves = (part.astype("bfloat16") for part in (query, key, value))
    cudnn.check_layout(*halves, mask, q_seqlen, kv_seqlen, None, None, None, None, cudnn.AttentionLayout[layout])
    q, k, v = (jnp.einsum(f"{layout}->BNTH", part).astype("float32") for part in (query, key, value))
    k, v = (jnp.repeat(part, q.shape[1] // k.shape[1], axis=1) for part in (k, v))
    scores = scale * q @ k.mT + (0 if mask is None else cudnn.combine_bias_and_mask(None, mask, jnp.bfloat16))
    scores = jnp.where(jnp.arange(k.shape[2]) < kv_seqlen[:, None, None, None], scores, -jnp.inf)
    is_query = jnp.arange(q.shape[2])[:, None] < q_seqlen[:, None, None, None]
    attended = jnp.einsum(f"BNTH->{layout}", jax.nn.softmax(scores) @ v * is_query).astype(query.dtype)
    return (attended, jax.nn.logsumexp(scores, axis=-1)) if settings.get("return_residual") else attended


def episode(group, context, ids, **fields):
    return Episode((0, 0), Task({}, "test", group), (Turn(tuple(context), tuple(ids)),), **fields)


def random_batch(seed=0, sizes=(4, 1, 3), vocab=100, longest=8):
    """Uneven groups, with prompts and completions of uneven lengths."""
    rng = np.random.default_rng(seed)
    episodes = []
    for group, size in enumerate(sizes):
        prompt = rng.integers(vocab, size=rng.integers(1, longest + 2)).tolist()
        episodes += [
            episode(group, prompt, rng.integers(vocab, size=rng.integers(1, longest + 1)).tolist()) for _ in range(size)
        ]
    batch = jaxpo.to_batch([episodes[i] for i in rng.permutation(len(episodes))])
    return batch.with_columns(advantage=rng.normal(size=len(episodes)))


accumulate = jax.jit(step.accumulate_gradients, static_argnums=0)


def loss_and_gradient(model, batch, terms, micro_batch_size=None):
    function, micro_batches, numbers = forward.prepare_loss(model.architecture, batch, terms, 1, micro_batch_size)
    (loss, metrics), gradients = accumulate(function, model.params, micro_batches, numbers)
    return jax.device_get(({"loss": loss, **metrics}, gradients))


def logp(model, batch, name="logp"):
    return forward.inspect_batch(model, batch, [name], None)[name]


def weights_of(run, at=None):
    pretrained = open_pretrained(str(run.path))
    architecture = Architecture(pretrained.config, "float32", make_mesh({}), pretrained.stop_ids)
    return jax.device_get(trained_params(run.path, at or checkpoint.saved_steps(run.path)[-1], architecture))


def is_timing(name):
    return "second" in name or "mfu" in name


def untimed(run):
    return [{name: value for name, value in line.items() if not is_timing(name)} for line in run.metrics]


def assert_same_run(left, right):
    assert untimed(left) == untimed(right)
    assert left.samples == right.samples
    assert (left.path / "events.jsonl").read_text() == (right.path / "events.jsonl").read_text()
    jax.tree.map(np.testing.assert_array_equal, weights_of(left), weights_of(right))


def assert_close(left, right, atol=1e-5, rtol=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=rtol), left, right)


def distance(left, right):
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: float(np.abs(a - b).max()), left, right)))


def vowels(completion):
    return sum(map(completion.count, "aeiou")) / max(len(completion), 1)
