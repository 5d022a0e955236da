"""From a Hugging Face `config.json` to the one decoder's settings. A family is a few lines, not a model of its own."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxpo.errors import InputError, require
from jaxpo.models.config import DecoderConfig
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
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_ATTENTION, _MLP = ("query", "key", "value", "output"), ("gate", "up", "down")
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Settings that would change the logits, with the values that the decoder implements. Any other is refused.
_FIXED: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "auto_map": (),
}


class Family(NamedTuple):
    """`prefix` starts its classes' names in transformers, and `defaults` are what a config there may leave out."""

    prefix: str
    defaults: Settings
    differences: Callable[[Settings], dict[str, Any]]


def _llama(given: Settings) -> dict[str, Any]:
    return {"biased": _biased_attention(given) + (_MLP if given.get("mlp_bias") else ())}


def _biased_attention(given: Mapping[str, Any]) -> tuple[str, ...]:
    return _ATTENTION if given.get("attention_bias") else ()


def _mistral(given: Settings) -> dict[str, Any]:
    return _windows(given, lambda _: True)


def _qwen2(given: Settings) -> dict[str, Any]:
    windows = _windows(given, lambda depth: depth >= given["max_window_layers"])
    return {"biased": _ATTENTION[:3], **(windows if given.get("use_sliding_window") else {})}


def _qwen3(given: Settings) -> dict[str, Any]:
    return _qwen2(given) | {"biased": _biased_attention(given), "head_norms": True}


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
    # transformers reads an attention cap for this family and never applies it, so no file can rely on one.
    _refuse_unless(given, "attn_logit_softcapping", ())
    period = given["sliding_window_pattern"]
    rotary = _rotary(given["rope_local_base_freq"], (given.get("rope_parameters") or {}).get(_SLIDING))
    windows = _windows(given, lambda depth: (depth + 1) % period != 0)
    return _gemma2(given) | windows | {"head_norms": True, "sliding_rotary": rotary}


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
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
FAMILIES = {
    "llama": Family("Llama", {}, _llama),
    "mistral": Family(
        "Mistral", {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}, _mistral
    ),
    "qwen2": Family("Qwen2", _QWEN, _qwen2),
    "qwen3": Family("Qwen3", _QWEN | {"head_dim": 128}, _qwen3),
    "gemma2": Family("Gemma2", _GEMMA | _GEMMA2, _gemma2),
    "gemma3_text": Family("Gemma3Text", _GEMMA | _GEMMA3 | {"rope_theta": 1e6, "rope_local_base_freq": 1e4}, _gemma3),
}


def text_settings(settings: Settings) -> dict[str, Any]:
    """The settings of the language model alone. Gemma 3 from 4B up comes with a vision tower."""
    if settings.get("model_type") != "gemma3" or not isinstance(settings.get("text_config"), dict):
        return dict(settings)
    shared = {
        key: value for key, value in settings.items() if key in ("eos_token_id", "id2label", "num_labels", *_FIXED)
    }
    name = "Gemma3TextForSequenceClassification" if is_reward_model(settings) else "Gemma3ForCausalLM"
    return (
        settings["text_config"] | shared | {"model_type": "gemma3_text", "architectures": [name], TEXT_PART: "gemma3"}
    )


def read_config(settings: Settings, name: str) -> DecoderConfig:
    family = settings.get("model_type")
    supported = f"jaxpo supports {', '.join(FAMILIES)} and gemma3"
    require(family in list(FAMILIES), f"The model {name} has the unsupported model_type {family!r}; {supported}.")
    try:
        return _read(FAMILIES[settings["model_type"]], settings)
    except InputError as error:
        raise InputError(f"The config.json of {name} {error}") from None
    except (TypeError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {name} has a setting of the wrong kind: {error!r}") from error


def is_reward_model(settings: Settings) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in settings.get("architectures") or ())


def reward_model_settings(settings: Settings, stop_ids: Collection[int]) -> dict[str, Any]:
    """What to change in a `config.json` for transformers to score as jaxpo does."""
    # It scores at the last token that is not padding, which must be the stop token.
    pad = None if settings.get("pad_token_id") in stop_ids else settings.get("pad_token_id")
    name = f"{FAMILIES[settings['model_type']].prefix}ForSequenceClassification"
    return {"architectures": [name], "id2label": {0: "score"}, "label2id": {"score": 0}, "pad_token_id": pad}


def _read(family: Family, settings: Settings) -> DecoderConfig:
    # A null is not the default: it turns a window or a cap off.
    given = {key: value for key, value in {**family.defaults, **settings}.items() if value is not None}
    for key in _SIZES:
        require(isinstance(given.get(key), int), f"has no whole number for {key}.")
    activation = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    for key, supported in (*_FIXED.items(), (activation, tuple(_ACTIVATIONS))):
        _refuse_unless(given, key, supported)
    if is_reward_model(settings):
        outputs = len(given["id2label"]) if "id2label" in given else given.get("num_labels", 2)
        require(outputs == 1, f"describes a classifier with {outputs} labels; a reward model has 1.")
        given["tie_word_embeddings"] = True  # it has no matrix of its own for predicting tokens
    given.setdefault("num_key_value_heads", given["num_attention_heads"])
    given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
    # transformers 4 has rope_theta and rope_scaling; transformers 5 has rope_parameters, perhaps by kind of layer.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    return DecoderConfig(
        **{key: given[key] for key in _SAME_NAMES if key in given},
        activation=_ACTIVATIONS[given.get(activation) or family.defaults.get(activation, "silu")],
        rotary=_rotary(given.get("rope_theta", Rotary.theta), rope.get(_FULL, rope)),
        **family.differences(given),
    )


def _windows(given: Settings, slides: Callable[[int], bool]) -> dict[str, Any]:
    """`slides` says which layers have the window, where the config does not list them."""
    depths = range(given["num_hidden_layers"])
    kinds = given.get("layer_types") or [_SLIDING if slides(depth) else _FULL for depth in depths]
    is_sound = len(kinds) == len(depths) and set(kinds) <= {_FULL, _SLIDING}
    require(is_sound, f"must have {_FULL} or {_SLIDING} for each layer in layer_types, not {kinds!r}.")
    sliding = tuple(depth for depth in depths if kinds[depth] == _SLIDING and "sliding_window" in given)
    return {"window": given.get("sliding_window"), "sliding_layers": sliding}


def _rotary(theta: float, rope: Settings | None) -> Rotary:
    given = {key: value for key, value in (rope or {}).items() if value is not None}
    given.setdefault("rope_type", given.get("type", "default"))
    for key, supported in (("rope_type", ("default", "linear", "llama3")), ("partial_rotary_factor", (1,))):
        _refuse_unless(given, key, supported, " in its rope_scaling or rope_parameters")
    kind, theta = given["rope_type"], given.get("rope_theta", theta)
    if kind == "default":
        return Rotary(theta)
    needed = [
        "factor",
        *(("low_freq_factor", "high_freq_factor", "original_max_position_embeddings") if kind == "llama3" else ()),
    ]
    for key in needed:
        require(isinstance(given.get(key), int | float), f"has {kind} rotary scaling, but no number for its {key}.")
    factor, *rest = (given[key] for key in needed)
    return Rotary(theta, factor, (rest[0] / rest[2], rest[1] / rest[2]) if rest else None)


def _refuse_unless(given: Settings, key: str, supported: tuple[Any, ...], where: str = "") -> None:
    if key in given and given[key] not in supported:
        raise InputError(f"sets {key} = {given[key]!r}{where}, which jaxpo does not support.")
