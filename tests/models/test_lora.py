"""Adapters: what trains, what samples, what the reference is, and what transformers and PEFT make of the export."""

import math
import shutil

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.models import lora
from tests import helpers

pytestmark = pytest.mark.integration

LORA = {"lora_rank": 2, "lora_targets": "query,down", "lr": 3e-2}
IDS = list(b"5+66=71 and more")


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return helpers.train(
        "sft", helpers.write_rows(folder / "rows.jsonl", helpers.ROWS), folder / "run", steps=3, **LORA
    )


def test_merging_adds_b_times_a_the_right_way_round():
    layers = {"up": np.eye(2)[None], "up_lora_a": np.array([[[1.0, 0]]]), "up_lora_b": np.array([[[0.0], [1]]])}
    merged = lora.merge(lora.Lora(1, 1.0, ("up",)), {"up": layers["up"]}, layers)
    assert list(merged) == ["up"] and (np.array([1, 0]) @ next(merged["up"].stream).T).tolist() == [1, 1]


def test_only_the_adapter_trains_the_sampler_uses_it_and_the_reference_shares_the_base(rows_file):
    method = jaxpo.methods.sft()
    ctx = helpers.setup(method, rows_file, **LORA)
    state = method.init(ctx)
    for step in range(1, 4):
        state, _, _ = method.step(state, ctx.at(step).tasks, ctx.at(step))
    now = ctx.at(4).replace(learner=state.learner, sampling=jaxpo.Sampling(max_new_tokens=8))
    assert jax.tree.map(np.shape, state.learner.params) == {
        "layers": {
            "query_lora_a": (2, 2, 128),
            "query_lora_b": (2, 128, 2),
            "down_lora_a": (2, 2, 256),
            "down_lora_b": (2, 128, 2),
        }
    }
    policy = {id(leaf) for leaf in jax.tree.leaves(now.models["policy"].params)}
    assert all(id(leaf) in policy for leaf in jax.tree.leaves(now.models["ref"].params))
    batch = jaxpo.to_batch(now.sample(now.tasks, 4))
    sampled = batch.columns["sampler_logp"][batch.mask]
    np.testing.assert_allclose(sampled, now.inspect(batch)[batch.mask], atol=1e-4)
    assert np.abs(sampled - now.inspect(batch, model="ref")[batch.mask]).max() > 0.1


def test_an_adapter_starts_as_the_model_itself(tmp_path, rows_file, adapted):
    full = helpers.train("sft", rows_file, tmp_path / "full", steps=1)
    assert adapted.curve("loss")[1] == pytest.approx(full.curve("loss")[1], abs=1e-6)


def test_after_an_sft_adapter_the_reference_includes_it_also_on_resume(tmp_path, pairs_file, adapted):
    options = LORA | {"model": adapted, "reference_cache": "none"}
    unbroken = helpers.train("dpo", pairs_file, tmp_path / "unbroken", steps=2, **options)
    assert unbroken.curve("loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    for steps in (1, 2):
        resumed = helpers.train("dpo", pairs_file, tmp_path / "resumed", steps=steps, **options)
    helpers.assert_same_run(resumed, unbroken)
    assert abs(unbroken.curve("loss")[2] - math.log(2)) > 1e-4


def test_a_run_keeps_a_base_that_could_vanish_and_notices_one_that_changed(tmp_path, rows_file):
    first = helpers.train("sft", rows_file, tmp_path / "first", steps=0)
    base = jaxpo.export(first, out=tmp_path / "base")
    on_run = helpers.train("sft", rows_file, tmp_path / "on_run", model=first, steps=0, **LORA)
    on_folder = helpers.train("sft", rows_file, tmp_path / "on_folder", model=base, steps=0, **LORA)
    shutil.rmtree(first.path)
    merged = jaxpo.export(on_run, out=tmp_path / "merged")
    assert (merged / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
    assert not list(on_folder.path.rglob("*.safetensors"))
    (base / "config.json").write_text((base / "config.json").read_text() + " ")
    with pytest.raises(InputError, match="which has changed since"):
        jaxpo.export(on_folder, out=tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(InputError, match="no longer there"):
        jaxpo.export(on_folder, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_peft_and_transformers_give_the_trained_models_log_probabilities(tmp_path, rows_file, adapted):
    peft, torch, transformers = (pytest.importorskip(name) for name in ("peft", "torch", "transformers"))
    ctx = helpers.setup(jaxpo.methods.sft(), rows_file, **LORA)
    learner = ctx.setup.new_learner()._replace(params=helpers.weights_of(adapted))
    batch = jaxpo.to_batch([helpers.episode(0, IDS[:4], IDS[4:])])
    ours = ctx.replace(learner=learner).inspect(batch)[batch.mask]
    assert np.abs(ours - ctx.inspect(batch)[batch.mask]).max() > 0.1
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(jaxpo.export(adapted, out=tmp_path / "adapter", adapter=True)),
        transformers.AutoModelForCausalLM.from_pretrained(jaxpo.export(adapted, out=tmp_path / "merged")),
    ):
        with torch.no_grad():
            logp = model(torch.tensor([IDS])).logits[0, 3:-1].log_softmax(-1).numpy()
        np.testing.assert_allclose(logp[np.arange(len(ours)), IDS[4:]], ours, atol=1e-4)


@pytest.mark.slow
def test_an_exported_reward_model_scores_alike_in_transformers_peft_and_jaxpo(tmp_path, pairs_file, rows_file):
    peft, torch, transformers = (pytest.importorskip(name) for name in ("peft", "torch", "transformers"))
    run = helpers.train("reward", pairs_file, tmp_path / "run", steps=3, **LORA)
    merged, adapter = (
        jaxpo.export(run, out=tmp_path / name, adapter=name == "adapter") for name in ("merged", "adapter")
    )
    (ours,) = helpers.scores_by(run, [("1+2=", "3")], rows_file)
    assert abs(ours) > 0.01 and helpers.scores_by(merged, [("1+2=", "3")], rows_file) == pytest.approx([ours], abs=1e-5)
    for model in (
        transformers.AutoModelForSequenceClassification.from_pretrained(merged),
        peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1),
    ):
        assert model(torch.tensor([[*b"1+2=3", 256]])).logits.item() == pytest.approx(ours, abs=1e-4)


@pytest.mark.slow
def test_a_mesh_does_not_change_an_adapters_update(tmp_path, rows_file):
    options = LORA | helpers.GRPO | {"lora_targets": (), "steps": 2, "optimizer": "sgd", "kl": 0.1}
    one = helpers.train("ppo", rows_file, tmp_path / "one", **options)
    cube = helpers.train("ppo", rows_file, tmp_path / "cube", mesh="data=2,fsdp=2,tensor=2", **options)
    helpers.assert_close(helpers.weights_of(cube), helpers.weights_of(one))
