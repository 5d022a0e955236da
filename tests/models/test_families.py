"""Each family against a small random model from transformers, with no setting left at its default."""

import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpo
from jaxpo.context.pretrained import open_pretrained
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture, Model
from jaxpo.models.families import read_config
from jaxpo.rollout.generate import generate
from tests import helpers
from tests.conftest import from_the_hub

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHAPE = helpers.UNUSUAL_SHAPE | {"eos_token_id": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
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
    "mixtral": {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_scaling": YARN},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.5,
        "linear_conv_kernel_dim": 3,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "phi3": {
        "pad_token_id": None,
        "head_dim": 8,
        "sliding_window": 5,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 4.0, 8.0]},
    },
    "olmo2": {"attention_bias": True, "rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "mscale": 0.7}},
    "smollm3": {"pad_token_id": None, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "gpt2": {"n_inner": 24, "layer_norm_epsilon": 1e-2, "n_positions": 64},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 50, "layer_norm_eps": 1e-2},
}
NOT_READ = {"gpt2": ("intermediate_size", "rope_theta"), "gpt_neox": ("rope_theta",)}
NOT_READ = {name: (*own, "num_key_value_heads", "head_dim", "rms_norm_eps") for name, own in NOT_READ.items()}
ON_A_MESH = ("qwen2", "gemma3_text", "qwen3_moe", "qwen3_5_text", "olmo2", "gpt2")
JOINED = ("phi3", "gpt2", "gpt_neox")  # transformers holds their queries, keys and values in one matrix
# The window is shorter than the longer prompt, and than the completions.
CONTEXTS = [(5, 17, 3, 99, 42, 8, 8, 61)] * 2 + [(30, 7, 1)] * 2
SAMPLING = jaxpo.Sampling(max_new_tokens=8, temperature=0.7), jax.random.key(0)


def their_config(family, **settings):
    return transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))


def save_random(folder, model):
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    ByteTokenizer().save(folder)
    return folder


def settings_of(family):
    return {key: value for key, value in SHAPE.items() if key not in NOT_READ.get(family, ())} | FAMILIES[family]


def save_family(folder, family, **changes):
    torch.manual_seed(0)
    config = their_config(family, **settings_of(family) | changes)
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
    turns = generate(model, ByteTokenizer(), CONTEXTS, [0, 0, 1, 1], [(1, n) for n in range(4)], *SAMPLING, 8)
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
        *(pytest.param(family, helpers.CUBE, marks=pytest.mark.slow) for family in ON_A_MESH),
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
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    least = {key: value for key, value in least.items() if key not in NOT_READ.get(family, ())}
    cases = {"changed": settings_of(family), "left out": least, "null window": least | {"sliding_window": None}}
    given = cases[settings]
    assert read_config(given | {"model_type": family}, "old") == read_config(
        their_config(family, **given).to_dict(), "new"
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_adapter_exports_merged_and_for_peft(tmp_path, rows_file, family):
    peft = pytest.importorskip("peft")
    base = save_family(tmp_path / "base", family)
    run = helpers.train("sft", rows_file, tmp_path / "run", model=base, steps=2, lr=3e-2, lora_rank=2)
    exported = [theirs(jaxpo.export(run, out=tmp_path / "merged"))]
    if family in JOINED:
        with pytest.raises(jaxpo.InputError, match="joins this model's query"):
            jaxpo.export(run, out=tmp_path / "adapter", adapter=True)
    else:
        adapter = jaxpo.export(run, out=tmp_path / "adapter", adapter=True)
        exported.append(peft.PeftModel.from_pretrained(theirs(base), adapter))
    turn = assert_same_model(ours(run.path), *exported)[0]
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
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "qwen3_5_text", "mixtral", "gpt2", "gpt_neox"])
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


@pytest.mark.slow
def test_the_text_part_of_a_qwen_with_a_vision_tower(tmp_path, rows_file):
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
    config = their_config("qwen3_5", text_config=settings_of("qwen3_5_text"), vision_config=vision)
    base = save_random(tmp_path / "base", transformers.Qwen3_5ForConditionalGeneration(config))
    run = helpers.train("sft", rows_file, tmp_path / "run", model=base, steps=0)
    exported = theirs(jaxpo.export(run, out=tmp_path / "exported"))
    assert_same_model(ours(base), theirs(base, "AutoModelForImageTextToText"), exported)


@pytest.mark.parametrize(
    ("family", "mesh", "micro_batch_size"),
    [
        *(pytest.param(family, None, None, marks=pytest.mark.integration) for family in ("qwen3_5_text", "qwen3_moe")),
        pytest.param("qwen3_5_text", helpers.CUBE, 2, marks=pytest.mark.slow),
        pytest.param("mixtral", {"fsdp": 2, "tensor": 2}, None, marks=pytest.mark.slow),
    ],
)
def test_long_packed_rows_give_transformers_log_probs_and_gradient(tmp_path, family, mesh, micro_batch_size):
    """They span several of the recurrence's chunks, and hold enough tokens to be sorted by expert."""
    folder, rng = save_family(tmp_path, family), np.random.default_rng(0)
    reference = theirs(folder)
    for name, parameter in reference.named_parameters():
        if name.endswith("A_log"):  # so that a state lasts beyond a chunk
            parameter.data -= 6
    reference.save_pretrained(folder)
    model = ours(folder, mesh)
    opening, episodes = rng.integers(256, size=70).tolist(), []
    for group, (length, completions) in enumerate([(1, (3, 150, 1)), (90, (64, 2, 30, 70)), (5, (9,)), (40, (1, 80))]):
        prompt = opening + rng.integers(256, size=length).tolist()
        episodes += [helpers.episode(group, prompt, rng.integers(256, size=own).tolist()) for own in completions]
    batch = jaxpo.to_batch(episodes)
    for episode, found in zip(episodes, helpers.logp(model, batch), strict=True):
        (turn,) = episode.turns
        logits = reference(input_ids=torch.tensor([turn.context + turn.ids])).logits[0, len(turn.context) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(found[: len(turn.ids)], expected.detach(), atol=5e-4)
        (-expected.sum() / batch.mask.sum()).backward()
    gradient = helpers.loss_and_gradient(model, batch, [jaxpo.Term("sft", jaxpo.losses.sft)], micro_batch_size)[1]
    np.testing.assert_allclose(gradient["embedding"], reference.get_input_embeddings().weight.grad, atol=1e-4)
    turns = generate(model, ByteTokenizer(), [tuple(opening), (1, 2, 3)], [0, 1], [(1, 0), (1, 1)], *SAMPLING, 8)
    helpers.assert_close([np.array(turn.logp) for turn in turns], [their_logp(reference, t) for t in turns], 5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_pretrained_weights_give_transformers_log_probs_before_and_after_training(tmp_path, rows_file, name):
    from_the_hub(name, ["config.json", "model.safetensors"])
    run = helpers.train("sft", rows_file, tmp_path / "run", model=name, steps=1, lr=1e-4)
    context = tuple(transformers.AutoTokenizer.from_pretrained(name).encode("The capital of France is"))
    for own, stored in ((name, name), (run.path, jaxpo.export(run, out=tmp_path / "exported"))):
        tokenizer, reference = (
            open_pretrained(str(own)).tokenizer,
            transformers.AutoModelForCausalLM.from_pretrained(stored, dtype=torch.float64),
        )
        assert tokenizer.encode("The capital of France is", start=True) == context
        (turn,) = generate(ours(own), tokenizer, [context], [0], [(1, 0)], *SAMPLING, 8)
        np.testing.assert_allclose(turn.logp, their_logp(reference, turn), atol=5e-3)


PEFT_FOLDERS = {
    "qwen2": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"up_proj": 1},
        "alpha_pattern": {"q_proj": 3},
    },
    "llama": {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"], "bias": "all"},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gpt_neox": {"target_modules": ["query_key_value"]},
}


def save_adapter(folder, base, **settings):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(theirs(base), peft.LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **settings))
    for parameter in adapted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.integration if name == "qwen2" else pytest.mark.slow)
        for name in PEFT_FOLDERS
    ],
)
def test_a_peft_folder_is_a_model_and_the_base_of_another_adapter(tmp_path, rows_file, family):
    adapted = save_adapter(tmp_path / "adapter", save_family(tmp_path / "base", family), **PEFT_FOLDERS[family])
    run = helpers.train("sft", rows_file, tmp_path / "run", model=tmp_path / "adapter", steps=0, lora_rank=2)
    assert_same_model(ours(tmp_path / "adapter"), adapted, theirs(jaxpo.export(run, out=tmp_path / "exported")))


@pytest.mark.integration
def test_a_peft_folder_that_cannot_be_merged_is_refused(tmp_path):
    base = save_family(tmp_path / "base", "qwen2")
    save_adapter(tmp_path / "dora", base, target_modules=["v_proj"], use_dora=True)
    with pytest.raises(jaxpo.InputError, match="use_dora"):
        ours(tmp_path / "dora")
    save_adapter(tmp_path / "plain", base, target_modules=["v_proj"])
    save_family(base, "qwen2", num_hidden_layers=2)
    with pytest.raises(jaxpo.InputError, match=r"layers\.2"):
        ours(tmp_path / "plain")
    shutil.rmtree(base)
    with pytest.raises(jaxpo.InputError, match="whose base cannot be opened"):
        ours(tmp_path / "plain")
