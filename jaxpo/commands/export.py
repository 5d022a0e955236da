"""Write a run's newest weights as a folder that transformers opens, or its adapter as one that PEFT does."""

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from typing import Literal

import jax

from jaxpo.context.pretrained import CHAT, adapter_of, open_pretrained, trained_params
from jaxpo.errors import InputError, full_disk_explained, require
from jaxpo.methods.recipes import reader_of
from jaxpo.models.architecture import Architecture
from jaxpo.models.config import mesh_for
from jaxpo.models.families import TEXT_PART, reward_model_settings
from jaxpo.models.peft import check_can_write, write_adapter
from jaxpo.models.weights import write_weights
from jaxpo.runs import bucket, folder, kept


def export(
    run: str | os.PathLike[str],
    /,
    *,
    out: str | os.PathLike[str],
    dtype: Literal["float32", "bfloat16"] = "float32",
    adapter: bool = False,
) -> Path:
    """Write a run's newest checkpoint, or that of RUN@STEP or RUN@best, as a folder that transformers opens.

    Args:
        out: A new or empty folder.
        dtype: The type of the weights. bfloat16 halves the size, and rounds away the smallest updates.
        adapter: Write a LoRA run's adapter alone, for PEFT, instead of merging it into the model.
    """
    require(dtype in ("float32", "bfloat16"), f"--dtype must be float32 or bfloat16, not {dtype!r}.")
    require(jax.process_count() == 1, "export is for one host. Run `jaxpo export` after the hosts have finished.")
    require(not bucket.is_address(os.fspath(out)), f"export writes to a folder, and --out {out} is an address.")
    with full_disk_explained(out):
        return _write(kept.locate(run), Path(out).expanduser(), dtype, adapter)


def _write(at: kept.Kept, out: Path, dtype: str, as_adapter: bool) -> Path:
    run = at.path
    record = folder.read_record(run)
    if (reader := reader_of(record)) is not None:
        raise InputError(
            f"The run {run} holds a {record['model_kind']}, which transformers lacks. {reader.how_to_open}"
        )
    base = record["adapter"]["base"] if record["adapter"] else None
    adapter, scores = adapter_of(record), record["head"] == "reward"
    require(adapter or not as_adapter, f"The run {run} was trained without --lora-rank, so it has no --adapter.")
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"--out {out} already exists and is not empty. Give a new folder.")
    pretrained = open_pretrained(at.name)
    is_part = as_adapter and TEXT_PART in pretrained.settings and base is not None
    require(
        not is_part,
        f"PEFT could not place this adapter, whose base has a vision tower. Export {run} without --adapter.",
    )
    if adapter and as_adapter:
        check_can_write(pretrained.config, adapter)
        is_stacked = base is not None and not (Path(base) / "config.json").exists() and Path(base).is_absolute()
        require(not is_stacked, f"The base of {run} is an adapter itself, or is gone. Export it without --adapter.")
    architecture = Architecture(pretrained.config, "float32", mesh_for(pretrained.config, None), pretrained.stop_ids)
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all.
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        staged = Path(scratch) / "model"
        staged.mkdir()
        if adapter and as_adapter:
            base = base or str((run / folder.MODEL).resolve())
            revision = None if Path(base).is_absolute() else record["fingerprints"]["model"]
            trained = trained_params(run, at.saved_step(), architecture)
            write_adapter(staged, pretrained.config, adapter, jax.device_get(trained), base, revision, dtype, scores)
            pretrained.tokenizer.save(staged)
        else:
            params = pretrained.weights.read(dataclasses.replace(architecture, scalar_head=scores))
            if scores:
                params.pop("unembedding", None)
            changes = reward_model_settings(pretrained.settings, pretrained.stop_ids) if scores else {}
            changes[CHAT] = record["arguments"]["chat"]
            whole = {key: value for key, value in pretrained.settings.items() if key != TEXT_PART}
            dataclasses.replace(pretrained, settings=whole).describe(staged, dtype, **changes)
            write_weights(staged, params, pretrained.config, dtype)
        for weights in staged.glob("*.safetensors"):  # the library makes them readable by their owner alone
            shutil.copymode(staged / "tokenizer_config.json", weights)
        staged.replace(target)
    return out
