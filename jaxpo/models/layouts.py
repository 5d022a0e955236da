"""Where each family's files keep each of the decoder's weights. `{}` stands for the layer, and `{expert}` too."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxpo.models.config import DecoderConfig

_ATTENTION = ("query", "key", "value")


class Layout(NamedTuple):
    """
    Attributes:
        layer: What the names of a layer's tensors start with.
        modules: Each weight's module, or its tensor if that has a name of its own. A bias lies beside its weight.
            Weights that share a module are its rows, in this order.
        transposed: Whether the layers' matrices are stored as `[inputs, outputs]`.
        by_head: Whether the rows of queries, keys and values alternate head by head.
    """

    layer: str
    modules: Mapping[str, str]
    transposed: bool = False
    by_head: bool = False

    def tensor(self, weight: str, is_stacked: bool) -> str:
        if weight.startswith("own."):
            return weight.removeprefix("own.")
        if weight in self.modules:
            module, kind = self.modules[weight], ".weight"
        else:
            module, kind = self.modules[weight.removesuffix("_bias")], ".bias"
        return (self.layer if is_stacked else "") + (module if module.endswith(("A_log", "dt_bias")) else module + kind)

    def sharing(self, weight: str) -> list[str]:
        """All the weights that lie in this one's tensor."""
        matrix = weight if weight in self.modules else weight.removesuffix("_bias")
        shared = [name for name, module in self.modules.items() if module == self.modules.get(matrix)]
        return [name + weight.removeprefix(matrix) for name in shared] or [weight]


_LLAMA = {
    "embedding": "model.embed_tokens",
    "unembedding": "lm_head",
    "scalar_head": "score",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "router": "mlp.gate",
    "expert_gate": "mlp.experts.{expert}.gate_proj",
    "expert_up": "mlp.experts.{expert}.up_proj",
    "expert_down": "mlp.experts.{expert}.down_proj",
    "delta_input": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_write": "linear_attn.in_proj_b",
    "delta_fade": "linear_attn.in_proj_a",
    "delta_fade_bias": "linear_attn.dt_bias",
    "delta_log_rate": "linear_attn.A_log",
    "delta_convolution": "linear_attn.conv1d",
    "delta_norm": "linear_attn.norm",
    "delta_output": "linear_attn.out_proj",
}
# Gemma and OLMo give Llama's name for the MLP's norm to another one.
_WITH_RESULT_NORMS = {
    "attention_result_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_result_norm": "post_feedforward_layernorm",
}
_MIXTRAL = {
    "router": "block_sparse_moe.gate",
    "expert_gate": "block_sparse_moe.experts.{expert}.w1",
    "expert_up": "block_sparse_moe.experts.{expert}.w3",
    "expert_down": "block_sparse_moe.experts.{expert}.w2",
}
_PHI3 = dict.fromkeys(_ATTENTION, "self_attn.qkv_proj") | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
_GPT2 = dict.fromkeys(_ATTENTION, "attn.c_attn") | {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "unembedding": "lm_head",
    "scalar_head": "score",
    "final_norm": "transformer.ln_f",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "output": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_NEOX = dict.fromkeys(_ATTENTION, "attention.query_key_value") | {
    "embedding": "gpt_neox.embed_in",
    "unembedding": "embed_out",
    "scalar_head": "score",
    "final_norm": "gpt_neox.final_layer_norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "output": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}
_LAYOUTS = {
    "llama": Layout("model.layers.{}.", _LLAMA),
    "mixtral": Layout("model.layers.{}.", _LLAMA | _MIXTRAL),
    "phi3": Layout("model.layers.{}.", _LLAMA | _PHI3),
    "gpt2": Layout("transformer.h.{}.", _GPT2, transposed=True),
    "gpt_neox": Layout("gpt_neox.layers.{}.", _NEOX, by_head=True),
}
# A vision tower, a head that drafts tokens, and masks and frequencies that follow from the config.
_UNUSED = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.|.*\.(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)$"
)


def layout_of(config: DecoderConfig) -> Layout:
    layout = _LAYOUTS[config.layout]
    return layout._replace(modules={**layout.modules, **_WITH_RESULT_NORMS}) if config.result_norms else layout


def usual_name(stored: str, config: DecoderConfig) -> str | None:
    """A tensor's name in a text model that transformers has saved whole, or None if the decoder has no use for it."""
    if config.own is not None:
        return stored
    if _UNUSED.match(stored):
        return None
    if config.layout == "gpt2" and re.match(r"(h|wte|wpe|ln_f)\.", stored):
        return f"transformer.{stored}"
    if config.layout == "gpt_neox":
        return re.sub(r"^lm_head\.", "embed_out.", stored)
    return stored.removeprefix("language_model.").replace("model.language_model.", "model.")
