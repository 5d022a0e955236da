"""PEFT's LoRA folders: write a run's adapter as one, and merge one into the tensors of its base."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxpo.errors import InputError, require
from jaxpo.models import hub
from jaxpo.models.config import DecoderConfig
from jaxpo.models.layouts import layout_of, usual_name
from jaxpo.models.lora import Lora, factor_names

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each of these would change what the factors mean. Any other variant of LoRA has tensors that betray it.
_REFUSED = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "target_parameters", "lora_bias")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Change(NamedTuple):
    """What an adapter does to one tensor: replace it, add `left @ right` to it, or both."""

    whole: np.ndarray | None = None
    left: np.ndarray | None = None
    right: np.ndarray | None = None

    def applied(self, tensor: np.ndarray) -> np.ndarray:
        tensor = tensor if self.whole is None else self.whole
        return tensor if self.left is None else np.asarray(tensor, np.float32) + self.left @ self.right


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() and not (folder / hub.CONFIG_FILE).exists()


def check_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    about = f"The adapter {folder}"
    require(settings.get("peft_type") == "LORA", f"{about} is of the kind {settings.get('peft_type')}, not LORA.")
    for name in _REFUSED:
        require(not settings.get(name), f"{about} sets {name}, which jaxpo does not support. Merge it with PEFT.")
    start = str(settings.get("init_lora_weights"))
    require(
        not start.startswith(_CHANGE_THE_BASE),
        f"{about} began with {start}, which changes its base. Merge it with PEFT.",
    )
    require(settings.get("base_model_name_or_path"), f"{about} names no base_model_name_or_path.")


def read_changes(folder: Path, settings: Mapping[str, Any], config: DecoderConfig) -> dict[str, Change]:
    """By the name of the base's tensor."""
    try:
        stored = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder / WEIGHTS_FILE} cannot be read: {error}") from error
    layout, changes = layout_of(config), dict[str, Change]()
    for key, tensor in stored.items():
        factor = re.fullmatch(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?", key.removeprefix(_PREFIX))
        module = factor[1] if factor else ""
        name = usual_name(
            f"{module}.weight" if factor else key.removeprefix(_PREFIX).replace(".base_layer.", "."), config
        )
        if name is None or (factor and factor[3] == "B"):
            continue
        change = changes.get(name, Change())
        if factor is None:
            changes[name] = change._replace(whole=tensor)
            continue
        other = re.sub(r"A(\.weight)?$", r"B\1", key)
        require(other in stored, f"{folder / WEIGHTS_FILE} holds {key}, but not {other}.")
        left, right = np.asarray(stored[other], np.float32), np.asarray(tensor, np.float32)
        patterns = (settings.get("alpha_pattern") or {}).items()
        alpha = next(
            (own for end, own in patterns if re.fullmatch(rf"(.*\.)?({end})", module)), settings.get("lora_alpha", 8)
        )
        left = left * np.float32(alpha / (math.sqrt(len(right)) if settings.get("use_rslora") else len(right)))
        is_transposed = factor[2] or (layout.transposed and name.startswith(layout.layer.partition("{")[0]))
        changes[name] = (
            change._replace(left=right.T, right=left.T) if is_transposed else change._replace(left=left, right=right)
        )
    return changes


def check_can_write(config: DecoderConfig, lora: Lora) -> None:
    joined = [target for target in lora.targets if len(layout_of(config).sharing(target)) > 1]
    require(
        not joined,
        f"transformers joins this model's {' and '.join(joined)} matrices with others, so PEFT has no place for their "
        "adapters. Export it without --adapter.",
    )


def write_adapter(
    folder: Path,
    config: DecoderConfig,
    lora: Lora,
    trained: Mapping[str, Any],
    base: str,
    revision: str | None,
    dtype: str,
    scores: bool,
) -> None:
    """If `scores`, the model is a reward model, and its head goes with the factors."""
    layout, tensors = layout_of(config), {f"{_PREFIX}score.weight": trained["scalar_head"]} if scores else {}
    modules = []
    for target in lora.targets:
        for index, depth in enumerate(config.depths_of(target)):
            modules.append(layout.layer.format(depth) + layout.modules[target])
            for letter, name in zip("AB", factor_names(target), strict=True):
                tensors[f"{_PREFIX}{modules[-1]}.lora_{letter}.weight"] = trained["layers"][name][index]
    tensors = {name: np.asarray(tensor, jnp.dtype(dtype)) for name, tensor in tensors.items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    ends = [layout.modules[target] for target in lora.targets]
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scores else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": ends
        if layout.transposed
        else [end.partition(".")[2] for end in ends],  # GPT-2 has two c_proj
        "fan_in_fan_out": layout.transposed,
        "modules_to_save": ["score"] if scores else None,
    }
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2))
