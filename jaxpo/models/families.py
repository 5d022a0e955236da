"""From a Hugging Face `config.json` to the one decoder's settings. A family is a few lines, not a model of its own."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxpo.errors import InputError, require
from jaxpo.models.config import DecoderConfig, DeltaRule, Experts
from jaxpo.models.rotary import Rotary

Settings = Mapping[str, Any]

# Set in the settings of a model whose files also hold a vision tower.
TEXT_PART = "text_part_of"

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SAME_NAMES = (
    *_SIZES,
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
)
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"}
_ACTIVATIONS["gelu"] = "exact_gelu"
_ATTENTION, _MLP = ("query", "key", "value", "output"), ("gate", "up", "down")
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
# Settings that would change the logits, with the values that the decoder implements. Any other is refused.
_FIXED: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "auto_map": (),
}


class Family(NamedTuple):
    """
    Attributes:
        prefix: What its classes' names in transformers start with.
        defaults: What a config there may leave out. It reads a `partial_rotary_factor` only if there is one here.
        differences: From Llama.
        aliases: Its own names for settings, by the usual ones.
        fixed: Further settings, with the values that the decoder implements.
    """

    prefix: str
    defaults: Settings
    differences: Callable[[Settings], dict[str, Any]]
    aliases: Mapping[str, str] = {}
    fixed: Mapping[str, tuple[Any, ...]] = {}


def _llama(given: Settings) -> dict[str, Any]:
    return {"biased": _biased_attention(given) + (_MLP if given.get("mlp_bias") else ())}


def _biased_attention(given: Mapping[str, Any]) -> tuple[str, ...]:
    return _ATTENTION if given.get("attention_bias") else ()


def _mistral(given: Settings) -> dict[str, Any]:
    return _windows(given, lambda _: True)


def _mixtral(given: Settings) -> dict[str, Any]:
    experts = Experts(given["num_local_experts"], given["num_experts_per_tok"], normalized=True)
    return _mistral(given) | {"experts": experts, "layout": "mixtral"}


def _qwen2(given: Settings) -> dict[str, Any]:
    windows = _windows(given, lambda depth: depth >= given["max_window_layers"])
    return {"biased": _ATTENTION[:3], **(windows if given.get("use_sliding_window") else {})}


def _qwen3(given: Settings) -> dict[str, Any]:
    return _qwen2(given) | {"biased": _biased_attention(given), "head_norms": True}


def _qwen3_moe(given: Settings) -> dict[str, Any]:
    experts = Experts(given["num_local_experts"], given["num_experts_per_tok"], bool(given.get("norm_topk_prob")))
    dense = _qwen3({**given, "max_window_layers": 0})
    return dense | {"experts": experts, "intermediate_size": given["moe_intermediate_size"]}


def _qwen3_5(given: Settings) -> dict[str, Any]:
    kinds, depths = given.get("layer_types"), range(given["num_hidden_layers"])
    period = kinds.index(_FULL) + 1 if kinds and _FULL in kinds else given["full_attention_interval"]
    pattern = [_RECURRENT if (depth + 1) % period else _FULL for depth in depths]
    is_periodic = period > 1 and len(depths) % period == 0 and (kinds or pattern) == pattern
    require(
        is_periodic, f"must repeat some {_RECURRENT} layers and one {_FULL} in layer_types, not {kinds or pattern}."
    )
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    rule = DeltaRule(period, *(given[f"linear_{size}"] for size in sizes))
    norms = {"head_norms": True, "norm_offset": 1.0}
    return norms | {"biased": _biased_attention(given), "output_gate": True, "delta_rule": rule}


def _gemma2(given: Settings) -> dict[str, Any]:
    return _windows(given, lambda depth: depth % 2 == 0) | {
        "biased": _biased_attention(given),
        "result_norms": True,
        "norm_offset": 1.0,
        "embedding_scale": given["hidden_size"] ** 0.5,
        "query_scale": given["query_pre_attn_scalar"] ** -0.5,
        "attention_cap": given.get("attn_logit_softcapping"),
        "logit_cap": given.get("final_logit_softcapping"),
    }


def _gemma3(given: Settings) -> dict[str, Any]:
    period, rope = given["sliding_window_pattern"], (given.get("rope_parameters") or {}).get(_SLIDING)
    rotary = _rotary(given, {"rope_theta": given["rope_local_base_freq"], **(rope or {})}, partial=False)[0]
    windows = _windows(given, lambda depth: (depth + 1) % period != 0)
    return _gemma2(given) | windows | {"head_norms": True, "sliding_rotary": rotary}


def _phi3(given: Settings) -> dict[str, Any]:
    return _mistral(given) | {"layout": "phi3"}


def _olmo2(given: Settings) -> dict[str, Any]:
    norms = {"input_norms": False, "result_norms": True, "head_norms": True, "joint_norms": True}
    return norms | {"biased": _biased_attention(given)}


def _smollm3(given: Settings) -> dict[str, Any]:
    depths, interval = range(given["num_hidden_layers"]), given["no_rope_layer_interval"]
    rotates = given.get("no_rope_layers") or [(depth + 1) % interval for depth in depths]
    windows = _windows(given, lambda depth: not rotates[depth]) if given.get("use_sliding_window") else {}
    return _llama(given) | windows | {"unrotated_layers": tuple(depth for depth in depths if not rotates[depth])}


def _gpt2(given: Settings) -> dict[str, Any]:
    scale = None if given.get("scale_attn_weights", True) else 1.0
    return _gpt(_ATTENTION) | {"rotary": None, "query_scale": scale, "layout": "gpt2"}


def _gpt_neox(given: Settings) -> dict[str, Any]:
    return _gpt(_biased_attention(given)) | {"parallel": given["use_parallel_residual"], "layout": "gpt_neox"}


def _gpt(biased: tuple[str, ...]) -> dict[str, Any]:
    return {"layer_norms": True, "gated": False, "biased": (*biased, "up", "down")}


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3_MOE = {
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_QWEN3_5 = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = {"max_position_embeddings": 131072, "vocab_size": 262208, "sliding_window_pattern": 6}
_GEMMA3 |= {"rope_theta": 1_000_000, "rope_local_base_freq": 10_000}
_PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_SMOLLM3 = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
_GPT2 = {"max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "hidden_act": "gelu_new", "tie_word_embeddings": True}
_GPT2_NAMES = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "rms_norm_eps": "layer_norm_epsilon",
    "hidden_act": "activation_function",
}
_GPT2_FIXED = {"scale_attn_by_inverse_layer_idx": (False,), "add_cross_attention": (False,)}
_NEOX = {"rms_norm_eps": 1e-5, "hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True}
_NEOX_NAMES = {"rms_norm_eps": "layer_norm_eps", "rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_GEMMA_NAMES, _MOE_NAMES = {"hidden_act": "hidden_activation"}, {"num_local_experts": "num_experts"}
FAMILIES = {
    "llama": Family("Llama", {}, _llama),
    "mistral": Family("Mistral", _MISTRAL | {"sliding_window": 4096}, _mistral),
    "mixtral": Family("Mixtral", _MISTRAL | _MIXTRAL, _mixtral, _MOE_NAMES, {"router_jitter_noise": (0,)}),
    "qwen2": Family("Qwen2", _QWEN, _qwen2),
    "qwen3": Family("Qwen3", _QWEN | {"head_dim": 128}, _qwen3),
    "qwen3_moe": Family(
        "Qwen3Moe", _QWEN | _QWEN3_MOE, _qwen3_moe, _MOE_NAMES, {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    ),
    "qwen3_5_text": Family("Qwen3_5Text", _QWEN3_5, _qwen3_5, fixed={"hidden_act": ("silu",)}),
    "gemma2": Family("Gemma2", _GEMMA | _GEMMA2, _gemma2, _GEMMA_NAMES),
    # transformers reads an attention cap for Gemma 3 and never applies it, so no file can rely on one.
    "gemma3_text": Family("Gemma3Text", _GEMMA | _GEMMA3, _gemma3, _GEMMA_NAMES, {"attn_logit_softcapping": ()}),
    "phi3": Family(
        "Phi3", _PHI3 | {"partial_rotary_factor": 1}, _phi3, fixed={"resid_pdrop": (0,), "embd_pdrop": (0,)}
    ),
    "olmo2": Family("Olmo2", {"rms_norm_eps": 1e-5}, _olmo2),
    "smollm3": Family("SmolLM3", _SMOLLM3 | {"no_rope_layer_interval": 4}, _smollm3),
    "gpt2": Family("GPT2", _GPT2, _gpt2, _GPT2_NAMES, _GPT2_FIXED),
    "gpt_neox": Family(
        "GPTNeoX", _NEOX | {"partial_rotary_factor": 0.25}, _gpt_neox, _NEOX_NAMES, {"hidden_dropout": (0,)}
    ),
}
# The text part of each family that comes with a vision tower, and its class as a language model.
_TEXT_PARTS = {"gemma3": ("gemma3_text", "Gemma3ForCausalLM"), "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM")}


def text_settings(settings: Settings) -> dict[str, Any]:
    """The settings of the language model alone, as transformers itself implements it."""
    whole = str(settings.get("model_type"))
    if whole == "phi3":  # whose files still name the code that transformers has since taken over
        return {key: value for key, value in settings.items() if key != "auto_map"}
    if whole not in _TEXT_PARTS or not isinstance(settings.get("text_config"), dict):
        return dict(settings)
    keys = ("eos_token_id", "id2label", "num_labels", *_FIXED, *(["tie_word_embeddings"] if whole == "qwen3_5" else []))
    family, name = _TEXT_PARTS[whole]
    name = f"{FAMILIES[family].prefix}ForSequenceClassification" if is_reward_model(settings) else name
    shared = {key: value for key, value in settings.items() if key in keys}
    return settings["text_config"] | shared | {"model_type": family, "architectures": [name], TEXT_PART: whole}


def read_config(settings: Settings, name: str) -> DecoderConfig:
    family = settings.get("model_type")
    supported = f"jaxpo supports {', '.join(sorted([*FAMILIES, *_TEXT_PARTS]))}"
    require(family in list(FAMILIES), f"The model {name} has the unsupported model_type {family!r}; {supported}.")
    try:
        return _read(FAMILIES[settings["model_type"]], settings)
    except InputError as error:
        raise InputError(f"The config.json of {name} {error}") from None
    except (TypeError, AttributeError, LookupError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {name} has a setting of the wrong kind: {error!r}") from error


def is_reward_model(settings: Settings) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in settings.get("architectures") or ())


def reward_model_settings(settings: Settings, stop_ids: Collection[int]) -> dict[str, Any]:
    """What to change in a `config.json` for transformers to score as jaxpo does."""
    # It scores at the last token that is not padding, which must be the stop token.
    pad = None if settings.get("pad_token_id") in stop_ids else settings.get("pad_token_id")
    family = FAMILIES.get(settings["model_type"])
    name = f"{family.prefix if family else ''}ForSequenceClassification"
    return {"architectures": [name], "id2label": {0: "score"}, "label2id": {"score": 0}, "pad_token_id": pad}


def _read(family: Family, settings: Settings) -> DecoderConfig:
    # A null is not the default: it turns a window or a cap off.
    given = {key: value for key, value in {**family.defaults, **settings}.items() if value is not None}
    for key, own in family.aliases.items():
        if (value := given.get(own, family.defaults.get(own))) is not None:
            given[key] = value
    if "n_inner" in family.aliases.values() and isinstance(given.get("hidden_size"), int):
        given["intermediate_size"] = given.get("n_inner", 4 * given["hidden_size"])
    for key in _SIZES:
        require(isinstance(given.get(key), int), f"has no whole number for {family.aliases.get(key, key)}.")
    for key, supported in {**_FIXED, "hidden_act": tuple(_ACTIVATIONS), **family.fixed}.items():
        _refuse_unless(given, key, supported, named=family.aliases.get(key))
    if is_reward_model(settings):
        outputs = len(given["id2label"]) if "id2label" in given else given.get("num_labels", 2)
        require(outputs == 1, f"describes a classifier with {outputs} labels; a reward model has 1.")
        given["tie_word_embeddings"] = True  # it has no matrix of its own for predicting tokens
    given.setdefault("num_key_value_heads", given["num_attention_heads"])
    given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
    given.setdefault("max_position_embeddings", DecoderConfig.max_position_embeddings)
    # transformers 4 has rope_theta and rope_scaling; transformers 5 has rope_parameters, perhaps by kind of layer.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    rotary, longest = _rotary(given, rope.get(_FULL, rope), "partial_rotary_factor" in family.defaults)
    usual: dict[str, Any] = {key: given[key] for key in _SAME_NAMES if key in given}
    usual["max_position_embeddings"] = longest
    usual |= {"activation": _ACTIVATIONS[given.get("hidden_act", "silu")], "rotary": rotary}
    return DecoderConfig(**usual | family.differences(given))


def _windows(given: Settings, slides: Callable[[int], bool]) -> dict[str, Any]:
    """`slides` says which layers have the window, where the config does not list them."""
    depths = range(given["num_hidden_layers"])
    kinds = given.get("layer_types") or [_SLIDING if slides(depth) else _FULL for depth in depths]
    is_sound = len(kinds) == len(depths) and set(kinds) <= {_FULL, _SLIDING}
    require(is_sound, f"must have {_FULL} or {_SLIDING} for each layer in layer_types, not {kinds!r}.")
    sliding = tuple(depth for depth in depths if kinds[depth] == _SLIDING and "sliding_window" in given)
    return {"window": given.get("sliding_window"), "sliding_layers": sliding}


def _rotary(model: Settings, rope: Settings, partial: bool) -> tuple[Rotary, int]:
    """With the most tokens that it serves."""
    outer = {key: model[key] for key in ("rope_theta", "partial_rotary_factor") if key in model}
    given = outer | {key: value for key, value in rope.items() if value is not None}
    given |= {key: model[key] for key in ["original_max_position_embeddings"] if key in model}
    given["rope_type"] = "longrope" if "short_factor" in given else given.get("rope_type", given.get("type", "default"))
    where = " in its rope_scaling or rope_parameters"
    _refuse_unless(given, "rope_type", ("default", "linear", "llama3", "yarn", "longrope"), where)
    if not partial:
        _refuse_unless(given, "partial_rotary_factor", (1,), where if "partial_rotary_factor" in rope else "")
    kind, longest = given["rope_type"], model["max_position_embeddings"]
    plain = Rotary(given.get("rope_theta", Rotary.theta), share=given.get("partial_rotary_factor", 1))

    def number(key: str) -> Any:
        require(isinstance(given.get(key), int | float), f"has {kind} rotary scaling, but no number for its {key}.")
        return given[key]

    if kind == "linear":
        return dataclasses.replace(plain, factor=number("factor")), longest
    if kind == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        factor, low, high, original = map(number, keys)
        return dataclasses.replace(plain, factor=factor, spared=(low / original, high / original)), longest
    if kind == "yarn":
        trained = given.get("original_max_position_embeddings") or longest
        factor = given.get("factor", longest / trained)
        return _yarn(plain, given, factor, trained, model["head_dim"]), max(longest, int(factor * trained))
    if kind == "longrope":
        # Beyond the original length transformers changes the frequencies of the whole sequence, which no cache can.
        original = number("original_max_position_embeddings")
        stretch = max(given.get("factor", longest / original), 1)
        magnitude = given.get("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original)))
        return dataclasses.replace(plain, factor=tuple(given["short_factor"]), magnitude=magnitude), original
    return plain, longest


def _yarn(plain: Rotary, given: Settings, factor: float, original: int, head_dim: int) -> Rotary:
    """arXiv 2309.00071: a pair that turns often within the original length is left as it is."""
    turning = int(head_dim * plain.share)

    def pair_that_turns(times: float) -> float:
        return turning / 2 * math.log(original / (2 * math.pi * times), plain.theta)

    def magnitude(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    first, last = pair_that_turns(given.get("beta_fast") or 32), pair_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    usual = magnitude(1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        usual = magnitude(given["mscale"]) / magnitude(given["mscale_all_dim"])
    ramp = max(first, 0), min(last, turning - 1)
    return dataclasses.replace(plain, factor=factor, ramp=ramp, magnitude=given.get("attention_factor", usual))


def _refuse_unless(
    given: Settings, key: str, supported: tuple[Any, ...], where: str = "", named: str | None = None
) -> None:
    if key in given and given[key] not in supported:
        raise InputError(f"sets {named or key} = {given[key]!r}{where}, which jaxpo does not support.")
