"""Model folders of real shapes, with random weights and the byte tokenizer."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from benchmarks.accelerator.job import Job
from benchmarks.accelerator.workload import MODELS
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.devices.mesh import AXES
from jaxpo.models.architecture import Architecture
from jaxpo.models.families import read_config
from jaxpo.models.pieces import Pieces, is_stacked
from jaxpo.models.weights import write_weights

# Drawing billions of numbers takes minutes, so tensors are stretches of one pool. Its size is prime: no rows repeat.
_POOL = 1_000_003


def write_random_model(folder: Path, settings: Mapping[str, Any]) -> None:
    rng = np.random.default_rng(0)
    pool = (0.02 * rng.standard_normal(_POOL, np.float32)).astype(jnp.bfloat16)

    def stream(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> Iterator[np.ndarray]:
        count, shape = (leaf.shape[0], leaf.shape[1:]) if is_stacked(path) else (1, leaf.shape)
        for _ in range(count):
            values = np.resize(rng.permutation(pool), math.prod(shape)).reshape(shape)
            yield 1 + 5 * values if len(shape) == 1 else values

    mesh: Any = AbstractMesh((1, 1, 1), AXES)
    config = read_config(settings, folder.name)
    shapes = Architecture(config, "bfloat16", mesh, ()).abstract_params()
    folder.mkdir(parents=True, exist_ok=True)
    ByteTokenizer().save(folder)
    weights = jax.tree.map_with_path(lambda path, leaf: Pieces(stream(path, leaf)), shapes)
    write_weights(folder, weights, config, "bfloat16")
    # Last, so that a folder with a config is whole.
    (folder / "config.json").write_text(json.dumps({**settings, "eos_token_id": ByteTokenizer.eos_id}))


def write(job: Job, role: str) -> None:
    name = getattr(job.sizes, role)
    if not (job.scratch / name / "config.json").exists():
        write_random_model(job.scratch / name, MODELS[name])
