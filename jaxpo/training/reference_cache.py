"""A frozen model's log-probabilities of pairs, kept on disk under its weights and the pairs' token ids."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import jaxpo
from jaxpo.devices import hosts, platform
from jaxpo.models.architecture import Architecture, Model, split_params
from jaxpo.training.batch import Batch
from jaxpo.training.forward import inspect_pairs_alone

if TYPE_CHECKING:
    from jaxtyping import Array, Float, UInt

FORMAT_VERSION = 1

logger = logging.getLogger("jaxpo")


def weights_digest(model: Model) -> str:
    """A digest of every weight but the adapter's and the head's. Names are no use: files and runs change under them."""
    sums = jax.tree.map(_checksums, split_params(model.params)[1])
    return hashlib.sha256(np.concatenate(jax.tree.leaves(hosts.fetch(sums))).tobytes()).hexdigest()


@jax.jit
def _checksums(weight: Float[Array, "..."]) -> UInt[Array, " 2"]:
    """Integer sums are exact, so the mesh does not change them, and the weights never leave their devices."""
    bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
    place = sum(jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * np.uint32(0x9E3779B1 ** (axis + 1) % 2**32)
                for axis in range(bits.ndim))  # fmt: skip
    mixed = (bits ^ (bits >> 15) ^ place) * np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 13
    return jnp.stack([mixed.sum(), (mixed * (2 * place + 1)).sum()])


def cached_logp(
    folder: Path | None, digest: str, architecture: Architecture, model: Callable[[], Model], batch: Batch
) -> Float[np.ndarray, "N T"]:
    """`logp` of a paired batch. `model` is called only if a pair is not on disk."""
    keys = [_key(digest, architecture, batch, row) for row in range(0, len(batch.mask), 2)]
    # Every host must miss the same pairs, so only the first keeps a cache, and the keys are its own.
    keys, found = hosts.on_first(lambda: (keys, _look_up(folder, keys)))
    logp, missing = np.zeros(batch.mask.shape, np.float32), []
    for pair, key in enumerate(keys):
        rows = slice(2 * pair, 2 * pair + 2)
        if len(found.get(key, b"")) == 4 * batch.mask[rows].sum():
            logp[rows][batch.mask[rows]] = np.frombuffer(found[key], "<f4")
        else:
            missing.append(pair)
    if missing:
        sides = 2 * np.array(missing)[:, None] + np.arange(2)
        logp[sides.ravel()] = inspect_pairs_alone(model(), batch.take(sides.ravel()), "logp")
        new = [(keys[rows[0] // 2], logp[rows][batch.mask[rows]].astype("<f4").tobytes()) for rows in sides]
        with _database(folder if hosts.is_first() else None) as database:
            if database:
                database.executemany("INSERT OR REPLACE INTO pairs VALUES (?, ?)", new)
    return np.where(batch.mask, logp, 0)


def _look_up(folder: Path | None, keys: list[bytes]) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    with _database(folder) as database:
        if database:
            for key in keys:
                found.update(database.execute("SELECT key, logp FROM pairs WHERE key = ?", (key,)))
    return found


def _key(digest: str, architecture: Architecture, batch: Batch, row: int) -> bytes:
    """All that the last bit of a value depends on, so that a hit gives exactly what a miss would have."""
    mesh = architecture.mesh
    machine = (
        jaxpo.__version__,
        jax.__version__,
        platform.machine_id(),
        mesh.devices.flat[0].device_kind,
        tuple(mesh.shape.items()),
    )
    ends = [np.flatnonzero(mask)[-1] + 1 for mask in batch.mask[row : row + 2]]
    sides = [(batch.tokens[r, :end].tolist(), batch.mask[r, :end].tolist()) for r, end in enumerate(ends, row)]
    parts = (
        digest,
        architecture.config,
        architecture.dtype,
        architecture.kernel,
        architecture.memory,
        machine,
        batch.prompts[row],
        sides,
    )
    return hashlib.sha256(repr(parts).encode()).digest()


@contextlib.contextmanager
def _database(folder: Path | None) -> Iterator[sqlite3.Connection | None]:
    """A transaction, or None. A cache that cannot be used costs time, but never the run."""
    if folder is None:
        yield None
        return
    path, opened = folder / f"reference-v{FORMAT_VERSION}.sqlite", False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS pairs (key BLOB PRIMARY KEY, logp BLOB)")
            opened = True
            yield database
    except (OSError, sqlite3.Error) as error:
        _warn_once(f"The reference cache {path} cannot be used ({error}), so log-probabilities are computed anew.")
        if not opened:
            yield None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
