"""Ids and logits equal the Hugging Face reference, on load and after export."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpo
from jaxpo.context.pretrained import open_pretrained
from jaxpo.data.tokenize import Encoder
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture, Model
from jaxpo.models.weights import write_weights
from tests import helpers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IDS = [5, 17, 3, 99, 42, 8, 8, 61, 30, 7, 1, 77, 12]
CHAT = [{"role": "user", "content": "What is 12 + 30? Réponds, 请回答 🙂"}]


def load(folder, mesh=None):
    pretrained = open_pretrained(str(folder))
    architecture = Architecture(pretrained.config, "float32", make_mesh(mesh or {}), pretrained.stop_ids)
    return Model(architecture, pretrained.weights.load(architecture))


def our_logits(model, ids, split=4):
    """At every position from `split - 1`, through the shared-prompt path."""
    batch = jaxpo.to_batch([helpers.episode(0, ids[:split], [*ids[split:], 0])])
    hidden = helpers.logp(model, batch, "hidden")[0, : len(ids) - split + 1]
    return hidden @ np.asarray(model.params.get("unembedding", model.params["embedding"])).T


def their_logits(folder, ids, split=4):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, split - 1 :].numpy()


def save_random_llama(folder, dtype=torch.float32, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**(helpers.UNUSUAL_SHAPE | settings)))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    open_pretrained("tiny").tokenizer.save(folder)
    return folder


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("tied", "dtype", "shard", "mesh"),
    [
        (True, torch.float32, "1GB", None),
        (False, torch.bfloat16, "20KB", helpers.CUBE),
        (True, torch.float16, "1GB", None),
    ],
)
def test_logits_match_with_non_default_settings(tmp_path, tied, dtype, shard, mesh):
    folder = save_random_llama(tmp_path, dtype, shard, tie_word_embeddings=tied)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (shard == "20KB")
    model = load(folder, mesh)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model.params)} == {"float32"}
    np.testing.assert_allclose(our_logits(model, IDS), their_logits(folder, IDS), atol=1e-4)


def test_weights_load_straight_into_their_shards(tmp_path):
    params = load(save_random_llama(tmp_path), helpers.CUBE).params
    for path, leaf in jax.tree.leaves_with_path(params):
        share = 1 if "norm" in path[-1].key else 4
        assert leaf.addressable_shards[0].data.size * share == leaf.size, path


def test_the_older_spelling_of_the_rotary_base_is_read(tmp_path):
    folder = save_random_llama(tmp_path, tie_word_embeddings=True)
    expected = their_logits(folder, IDS)
    edit_config(folder, rope_parameters=None, rope_scaling=None, rope_theta=50.0)
    np.testing.assert_allclose(our_logits(load(folder), IDS), expected, atol=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_an_exported_run_has_the_trained_logits(tmp_path, rows_file, tied):
    base = save_random_llama(tmp_path / "base", tie_word_embeddings=tied)
    run = helpers.train("sft", rows_file, tmp_path / "run", model=base, steps=2, lr=1e-2)
    exported = jaxpo.export(run, out=tmp_path / "exported")
    trained = our_logits(load(run.path), IDS)
    np.testing.assert_allclose(their_logits(exported, IDS), trained, atol=1e-4)
    assert np.abs(trained - their_logits(base, IDS)).max() > 0.1
    assert ("lm_head.weight" in load_file(exported / "model.safetensors")) != tied
    halved = jaxpo.export(run, out=tmp_path / "halved", dtype="bfloat16")
    assert transformers.AutoModelForCausalLM.from_pretrained(halved).dtype == torch.bfloat16


def test_weights_written_in_several_files_open_in_both_libraries(tmp_path):
    folder = save_random_llama(tmp_path)
    expected, model = their_logits(folder, IDS), load(folder)
    (folder / "model.safetensors").unlink()
    write_weights(folder, model.params, model.architecture.config, "float32", max_file_bytes=50_000)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    np.testing.assert_array_equal(their_logits(folder, IDS), expected)
    assert helpers.distance(load(folder).params, model.params) == 0


@pytest.mark.parametrize("kind", ["byte", "sentencepiece"])
def test_an_exported_tokenizer_gives_the_same_ids_in_transformers(tmp_path, request, kind):
    pretrained = open_pretrained("tiny", "byte" if kind == "byte" else str(request.getfixturevalue("spiece")))
    pretrained.describe(tmp_path)
    ours, theirs = pretrained.tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "What is 12 + 30, café?"
    assert tuple(theirs.encode(text)) == ours.encode(text, start=True)
    assert theirs.eos_token_id == ours.eos_id
    if kind == "byte":
        ids = Encoder(ours, pretrained.stop_ids).prompt({"prompt": CHAT})
        assert tuple(theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]) == ids
        assert theirs.decode(ids, skip_special_tokens=True) == ours.decode(ids) == CHAT[0]["content"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"attention_bias": True}, r"lack model.layers.0.self_attn.k_proj.bias"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' in its rope_scaling"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "no number for its low_freq_factor"),
        ({"rope_scaling": "linear"}, "wrong kind"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "qwen3_5_text", "layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 4}, "lack model.layers.3"),
        ({"num_hidden_layers": 2}, "hold model.layers.2"),
        ({"intermediate_size": 41}, "has shape"),
        ({"tie_word_embeddings": True}, "hold lm_head.weight"),
        ({"vocab_size": 100}, "tokenizer has 262 tokens"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    edit_config(save_random_llama(tmp_path), **changes)
    with pytest.raises(jaxpo.InputError, match=message):
        load(tmp_path)


def test_a_tied_head_that_is_stored_twice_loads(tmp_path):
    path = save_random_llama(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, path)
    assert "unembedding" not in load(tmp_path).params


def test_missing_and_damaged_weights_are_named(tmp_path):
    path = save_random_llama(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(jaxpo.InputError, match="damaged"):
        load(tmp_path)
    path.unlink()
    with pytest.raises(jaxpo.InputError, match=r"no model\.safetensors"):
        load(tmp_path)


@pytest.mark.integration
def test_smollm2_ids_and_logits_match_on_load_and_after_training_and_export(smol, tmp_path, record_property):
    def check(ours, theirs):
        pretrained, reference = open_pretrained(str(ours)), transformers.AutoTokenizer.from_pretrained(theirs)
        encoder = Encoder(pretrained.tokenizer, pretrained.stop_ids)
        assert encoder.prompt({"prompt": CHAT[0]["content"]}) == tuple(reference.encode(CHAT[0]["content"]))
        ids = list(encoder.prompt({"prompt": CHAT}))
        assert ids == reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        logits = our_logits(load(ours), ids)
        gap = float(np.abs(logits - their_logits(theirs, ids)).max())
        record_property("largest logit difference", gap)
        assert gap < 1e-3
        return logits

    before = check(helpers.SMOL, smol)
    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"prompt": CHAT, "completion": "42"}])
    run = helpers.train(
        "sft", data, tmp_path / "run", model=helpers.SMOL, steps=1, batch_size=1, optimizer="sgd", lr=0.01
    )
    after = check(run.path, jaxpo.export(run, out=tmp_path / "exported"))
    assert np.abs(after - before).max() > 0.01
