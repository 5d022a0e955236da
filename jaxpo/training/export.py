"""Write a run's newest weights as a folder that transformers opens."""

import shutil
import tempfile
from pathlib import Path

from jaxpo.errors import require
from jaxpo.models.config import mesh_for
from jaxpo.models.decoder import Architecture
from jaxpo.models.weights import write_weights
from jaxpo.training import folder
from jaxpo.training.origin import open_origin


def export_run(run: Path, out: Path, dtype: str) -> Path:
    folder.read_record(run)
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"--out {out} already exists and is not empty. Give a new folder.")
    origin = open_origin(str(run.resolve()))
    params = origin.load(Architecture(origin.config, "float32", mesh_for(origin.config, None), origin.stop_ids))
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all.
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        staged = Path(scratch) / "model"
        staged.mkdir()
        origin.describe(staged, dtype)
        write_weights(staged, params, dtype)
        for weights in staged.glob("*.safetensors"):  # the library makes them readable by their owner alone
            shutil.copymode(staged / "config.json", weights)
        staged.replace(target)
    return out
