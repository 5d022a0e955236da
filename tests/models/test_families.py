"""Each family against a small random model from transformers, with no setting left at its default."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpo
from jaxpo.context.pretrained import open_pretrained
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.decoder import Architecture, Model
from jaxpo.models.families import read_config
from jaxpo.rollout.generate import generate
from tests import helpers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHAPE = helpers.UNUSUAL_SHAPE | {"eos_token_id": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 9, "final_logit_softcapping": 2.0}
# In the spelling of transformers 4, which the published files have.
FAMILIES = {
    "llama": {
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"sliding_window": 5},
    "qwen2": QWEN | {"tie_word_embeddings": True},
    "qwen3": QWEN | {"attention_bias": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA
    | {
        "sliding_window_pattern": 3,
        "rope_local_base_freq": 7.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
}
# The window is shorter than the longer prompt, and than the completions.
CONTEXTS = [(5, 17, 3, 99, 42, 8, 8, 61)] * 2 + [(30, 7, 1)] * 2


def their_config(family, **settings):
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))


def save_random(folder, model):
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    ByteTokenizer().save(folder)
    return folder


def save_family(folder, family):
    torch.manual_seed(0)
    config = their_config(family, **SHAPE | FAMILIES[family])
    return save_random(folder, transformers.AutoModelForCausalLM.from_config(config))


def theirs(folder, kind="AutoModelForCausalLM"):
    model, found = getattr(transformers, kind).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def ours(folder, mesh=None):
    pretrained = open_pretrained(str(folder))
    architecture = Architecture(pretrained.config, "float32", make_mesh(mesh or {}), pretrained.stop_ids)
    return Model(architecture, pretrained.weights.load(architecture))


def their_logp(model, turn):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([turn.context + turn.ids])).logits[0, len(turn.context) - 1 : -1]
    return (logits / turn.temperature).log_softmax(-1)[range(len(turn.ids)), turn.ids].numpy()


def assert_same_model(model, *references):
    """In the sampler, through its cache, and in the trainer, through its shared prompts."""
    sampling, ids = jaxpo.Sampling(max_new_tokens=8, temperature=0.7), [(1, n) for n in range(4)]
    turns = generate(model, ByteTokenizer(), CONTEXTS, [0, 0, 1, 1], ids, sampling, jax.random.key(0), 8)
    episodes = [dataclasses.replace(helpers.episode(n // 2, [0], [0]), turns=(t,)) for n, t in enumerate(turns)]
    for turn, trained in zip(turns, helpers.logp(model, jaxpo.to_batch(episodes)), strict=True):
        for expected in (their_logp(reference, turn) for reference in references):
            np.testing.assert_allclose(turn.logp, expected, atol=2e-4)
            np.testing.assert_allclose(trained[: len(turn.ids)], expected, atol=2e-4)
    return turns


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        *((family, None) for family in FAMILIES),
        *(pytest.param(family, helpers.CUBE, marks=pytest.mark.slow) for family in ("qwen2", "gemma3_text")),
    ],
)
@pytest.mark.integration
def test_sampler_and_trainer_give_transformers_log_probs(tmp_path, family, mesh):
    folder = save_family(tmp_path, family)
    assert_same_model(ours(folder, mesh), theirs(folder))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", ["changed", "left out", "null window"])
def test_a_config_means_what_transformers_makes_of_it(family, settings):
    least = {
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 8,
        "num_hidden_layers": 30,
        "num_attention_heads": 32,
    }
    given = {"changed": SHAPE | FAMILIES[family], "left out": least, "null window": least | {"sliding_window": None}}[
        settings
    ]
    assert read_config(given | {"model_type": family}, "old") == read_config(
        their_config(family, **given).to_dict(), "new"
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_adapter_exports_merged_and_for_peft(tmp_path, rows_file, family):
    peft = pytest.importorskip("peft")
    base = save_family(tmp_path / "base", family)
    run = helpers.train("sft", rows_file, tmp_path / "run", model=base, steps=2, lr=3e-2, lora_rank=2)
    adapted = peft.PeftModel.from_pretrained(theirs(base), jaxpo.export(run, out=tmp_path / "adapter", adapter=True))
    turn = assert_same_model(ours(run.path), theirs(jaxpo.export(run, out=tmp_path / "merged")), adapted)[0]
    assert np.abs(their_logp(theirs(base), turn) - turn.logp).max() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_weights_gradient_is_transformers(tmp_path, family):
    row = {"prompt": "12345678", "completion": "abcdefg"}
    base, data = save_family(tmp_path / "base", family), helpers.write_rows(tmp_path / "rows.jsonl", [row])
    options = {"steps": 1, "batch_size": 1, "optimizer": "sgd", "lr": 1.0, "max_grad_norm": 0}
    run = helpers.train("sft", data, tmp_path / "run", model=base, **options)
    before, after = theirs(base), theirs(jaxpo.export(run, out=tmp_path / "exported"))
    ids = torch.tensor([[*b"12345678abcdefg", 256]])
    torch.nn.functional.cross_entropy(before(input_ids=ids).logits[0, 7:-1], ids[0, 8:]).backward()
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        np.testing.assert_allclose((old - new).detach(), old.grad, atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_reward_model_exports_as_its_familys_classifier(tmp_path, pairs_file, rows_file, family):
    base = save_family(tmp_path / "base", family)
    run = helpers.train("reward", pairs_file, tmp_path / "run", model=base, steps=2, head_lr=0.1)
    exported = jaxpo.export(run, out=tmp_path / "exported")
    classifier, answered = (
        theirs(exported, "AutoModelForSequenceClassification"),
        [("1+2=", "3"), ("1+2=", "3x"), ("a", "b")],
    )
    with torch.no_grad():
        expected = [classifier(torch.tensor([[*"".join(texts).encode(), 256]])).logits.item() for texts in answered]
    assert np.ptp(expected) > 0.01
    assert helpers.scores_by(str(exported), answered, rows_file) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_text_part_of_a_gemma_with_a_vision_tower(tmp_path, rows_file):
    torch.manual_seed(0)
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    text = SHAPE | FAMILIES["gemma3_text"] | {"final_logit_softcapping": None}
    config = their_config("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    base = save_random(tmp_path / "base", transformers.Gemma3ForConditionalGeneration(config))
    run = helpers.train("sft", rows_file, tmp_path / "run", model=base, steps=0, lora_rank=2)
    exported = theirs(jaxpo.export(run, out=tmp_path / "exported"))
    assert type(exported).__name__ == "Gemma3ForCausalLM"
    assert_same_model(ours(base), theirs(base), exported)
    with pytest.raises(jaxpo.InputError, match="vision tower"):
        jaxpo.export(run, out=tmp_path / "adapter", adapter=True)

    expected, stored = ours(base).params, load_file(base / "model.safetensors")
    respelt = {re.sub(r"^language_model\.model\.", "model.language_model.", name): stored[name] for name in stored}
    assert respelt.keys() != stored.keys()
    save_file(respelt, base / "model.safetensors")
    assert helpers.distance(ours(base).params, expected) == 0
