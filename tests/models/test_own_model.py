"""A user's Flax model, against the same module called on one sequence at a time."""

import dataclasses
import functools
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpo
from jaxpo.context.pretrained import open_pretrained
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture, Model
from jaxpo.rollout.generate import generate
from tests import helpers

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
EXAMPLE = MANUAL.partition("# looped.py\n")[2].partition("```")[0]
MODEL = "looped.py:Looped"
CONTEXTS = [(5, 17, 3, 99, 42, 8, 8, 61)] * 2 + [(30, 7, 1)] * 2


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "looped.py").write_text(EXAMPLE)
    return file


def plain_module():
    return runpy.run_path("looped.py")["Looped"](ByteTokenizer.vocab_size, nnx.Rngs(0))


def plain_logp(module, context, ids):
    tokens, attend = np.array([[*context, *ids]]), functools.partial(jax.nn.dot_product_attention, is_causal=True)
    hidden = module(tokens, np.arange(tokens.shape[1])[None], attend)[0, len(context) - 1 : -1]
    return jax.nn.log_softmax(hidden @ module.unembedding().T)[np.arange(len(ids)), np.array(ids)]


@pytest.mark.parametrize("mesh", [{}, pytest.param(helpers.CUBE, marks=pytest.mark.integration)])
def test_the_sampler_and_the_trainer_give_the_modules_own_log_probs(mesh):
    pretrained, module = open_pretrained(MODEL), plain_module()
    architecture = Architecture(pretrained.config, "float32", make_mesh(mesh), pretrained.stop_ids)
    model = Model(architecture, pretrained.weights.load(architecture))
    assert model.params["own.up.kernel"].addressable_shards[0].data.shape == (64, 128 if mesh else 256)
    sampling, ids = jaxpo.Sampling(max_new_tokens=8), [(1, n) for n in range(4)]
    turns = generate(model, ByteTokenizer(), CONTEXTS, [0, 0, 1, 1], ids, sampling, jax.random.key(0), 8)
    episodes = [dataclasses.replace(helpers.episode(n // 2, [0], [0]), turns=(t,)) for n, t in enumerate(turns)]
    for turn, trained in zip(turns, helpers.logp(model, jaxpo.to_batch(episodes)), strict=True):
        expected = nnx.jit(plain_logp, static_argnums=(1, 2))(module, turn.context, turn.ids)
        helpers.assert_close([np.array(turn.logp), trained[: len(turn.ids)]], [expected] * 2)


@pytest.mark.integration
def test_a_step_follows_the_modules_own_gradient(tmp_path):
    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": "1234", "completion": "abc"}])
    options = {"steps": 1, "batch_size": 1, "optimizer": "sgd", "lr": 1.0, "max_grad_norm": 0}
    after = helpers.weights_of(helpers.train("sft", data, tmp_path / "run", model=MODEL, **options))
    gradient = nnx.grad(lambda module: -plain_logp(module, b"1234", (*b"abc", 256)).mean())(module := plain_module())
    helpers.assert_close(after["own.heads_in.kernel"], module.heads_in.kernel[...] - gradient.heads_in.kernel[...])
    helpers.assert_close(after["own.tokens.embedding"], module.tokens.embedding[...] - gradient.tokens.embedding[...])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        pytest.param("grpo", {"kl": 0.1}, marks=pytest.mark.integration),
        pytest.param("ppo", helpers.GRPO, marks=pytest.mark.slow),
        pytest.param("grpo", {"optimizer": "muon", "mesh": "fsdp=2,tensor=2"}, marks=pytest.mark.slow),
    ],
)
def test_it_resumes_reports_and_starts_another_run(tmp_path, rows_file, method, options):
    unbroken = helpers.train(method, rows_file, tmp_path / "unbroken", model=MODEL, steps=2, **options)
    for steps in (1, 2):
        resumed = helpers.train(method, rows_file, tmp_path / "resumed", model=MODEL, steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    assert min(resumed.curve("grad_norm").values()) > 0 and (resumed.path / "report.html").exists()
    exported = jaxpo.export(resumed, out=tmp_path / "exported")
    greedy = {"temperature": 0, "max_new_tokens": 8, "mesh": "data=1"}
    assert jaxpo.sample(exported, "1+2=", **greedy) == jaxpo.sample(resumed.path, "1+2=", **greedy)
    later = helpers.train("sft", rows_file, tmp_path / "later", model=resumed, steps=0)
    policy = {name: array for name, array in helpers.weights_of(resumed).items() if name != "scalar_head"}
    assert helpers.distance(helpers.weights_of(later), policy) == 0


@pytest.mark.integration
def test_a_sweep_runs_on_it(tmp_path, rows_file, held_file):
    arguments = f'model = "{MODEL}"\ndata = "{rows_file}"\ntest_data = "{held_file}"\nsteps = 2\nmesh = "data=1"'
    arms = "arms.still = { lr = 1e-9 }\narms.moving = { lr = 0.01 }"
    (file := tmp_path / "sweep.toml").write_text(f'method = "sft"\nseeds = [0, 1]\n{arms}\n[args]\n{arguments}\n')
    jaxpo.sweep(file, out=tmp_path / "sweep", quiet=True)
    runs = {arm: jaxpo.Run(min((tmp_path / "sweep" / "arms" / arm).iterdir())) for arm in ("still", "moving")}
    assert runs["moving"].curve("loss")[2] < runs["still"].curve("loss")[2]


@pytest.mark.integration
def test_a_run_opens_once_its_moved_code_is_named(tmp_path, rows_file, file, monkeypatch):
    run = helpers.train("sft", rows_file, tmp_path / "run", model=f"{file}:Looped", steps=1)
    greedy = {"temperature": 0, "max_new_tokens": 4, "mesh": "data=1"}
    before = jaxpo.sample(run.path, "1+2=", **greedy)
    (tmp_path / "elsewhere").mkdir()
    moved = file.rename(tmp_path / "elsewhere" / file.name)
    with pytest.raises(jaxpo.InputError, match="name it once at its new place"):
        jaxpo.sample(run.path, "1+2=", **greedy)
    jaxpo.sample(f"{moved}:Looped", "1+2=", **greedy)
    assert jaxpo.sample(run.path, "1+2=", **greedy) == before


@pytest.mark.integration
def test_weights_are_not_run_under_code_that_has_changed(tmp_path, rows_file, file):
    run = helpers.train("sft", rows_file, tmp_path / "run", model=f"{file}:Looped", steps=1)
    file.write_text(file.read_text().replace("nnx.gelu", "nnx.silu"))
    with pytest.raises(jaxpo.InputError, match="code has changed"):
        jaxpo.sample(run.path, "1+2=")
    with pytest.raises(jaxpo.InputError, match="model"):
        helpers.train("sft", rows_file, tmp_path / "run", model=f"{file}:Looped", steps=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vocab_size, rngs,", "rngs, vocab_size=3, /,", "fails"),
        ("vocab_size", "size", "must take vocab_size and rngs"),
        ("def unembedding", "def head", r"unembedding\(\)"),
        ("embedding[...]", "embedding[...].T", r"must give \[262, 64\]"),
        ("attend(query, key, value)", "query", "must call attend"),
        ("return self.norm(x)", "return self.norm(x)[:, -1]", r"hidden states \[B, S, D\]"),
        ("self.loops = loops", "self.loops, self.drop = loops, nnx.Dropout(0.1, rngs=rngs)", "only nnx.Param"),
        ("return self.norm(x)", "return self.norm(x.cumsum(1))", "depends on its neighbours"),
        ("self.positions(positions)", "self.positions.embedding[: tokens.shape[1]]", "its index"),
    ],
)
def test_a_model_that_breaks_the_interface_is_told_how(tmp_path, rows_file, old, new, message):
    (file := tmp_path / "broken.py").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(jaxpo.InputError, match=message):
        helpers.train("sft", rows_file, tmp_path / "run", model=f"{file}:Looped", steps=1)


def test_what_needs_jaxpos_decoder_is_refused(tmp_path, rows_file):
    with pytest.raises(jaxpo.InputError, match="--lora-rank is for jaxpo's decoder"):
        helpers.train("sft", rows_file, tmp_path / "run", model=MODEL, lora_rank=2)
