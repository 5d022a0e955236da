"""Write a Llama with a byte-level BPE tokenizer, such as SmolLM2, in llama.cpp's format."""

import json
import tempfile
from pathlib import Path

import gguf
import jax
import numpy as np

from jaxpo.context.pretrained import open_pretrained
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.architecture import Architecture

NAMES = {"attention_norm": "attn_norm", "query": "attn_q", "key": "attn_k", "value": "attn_v", "output": "attn_output"}
NAMES |= {"mlp_norm": "ffn_norm", "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}


def write_gguf(model: str, path: Path) -> None:
    pretrained, writer = open_pretrained(model), gguf.GGUFWriter(path, "llama")
    config = pretrained.config
    params = jax.device_get(pretrained.weights.load(Architecture(config, "float32", make_mesh({}), ())))
    with tempfile.TemporaryDirectory() as folder:
        pretrained.tokenizer.save(Path(folder))
        stored = json.loads((Path(folder) / "tokenizer.json").read_bytes())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    added = {token["content"] for token in stored["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])
    writer.add_eos_token_id(pretrained.stop_ids[0])
    writer.add_add_bos_token(False)
    writer.add_chat_template(pretrained.tokenizer.template)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rotary.theta)
    writer.add_tensor("token_embd.weight", params["embedding"])
    writer.add_tensor("output_norm.weight", params["final_norm"])
    for depth in range(config.num_hidden_layers):
        for ours, theirs in NAMES.items():
            weight = params["layers"][ours][depth]
            if ours in ("query", "key"):  # llama.cpp rotates neighbours, not halves
                weight = (
                    weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
                )
            writer.add_tensor(f"blk.{depth}.{theirs}.weight", np.ascontiguousarray(weight))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
