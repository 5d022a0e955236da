"""Orbax checkpoints in `checkpoints/STEP/`. A folder gets that name only once it is whole.

A bucket cannot rename, so there a file inside the folder says so.
"""

import contextlib
import errno
import itertools
import json
import math
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpo import codec
from jaxpo.devices import hosts
from jaxpo.errors import FREE_SOME_SPACE, InputError, first_line, require
from jaxpo.models.pieces import Pieces, is_stacked
from jaxpo.runs import bucket, transfer
from jaxpo.runs.checksums import MODULUS, checksums, label, sum_of_bits
from jaxpo.training.step import Learner, by_path

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_UNFINISHED = re.compile(r".*\.(orbax-checkpoint-tmp.*|deleting)")
_COMMITTED, _SIZES = "commit_success.txt", "sizes.json"
_LONGEST_SAVE = 24 * 3600  # seconds. Orbax would give up on a large model and a slow disk


class Unreadable(InputError):
    """A checkpoint that is damaged, or that this process may not read."""

    def __init__(self, run: Path, step: int, reason: str) -> None:
        path = bucket.shown(run / FOLDER / str(step))
        self.problem = f"The checkpoint {path} could not be read: {reason.rstrip('.')}."
        if saved_steps(run)[0] == step:
            fix = "There is no earlier one. Restore it from a copy, or train again with a new --out."
        elif can_set_aside(run):
            fix = "Repeat the command that trained it, which goes back to an earlier one."
        else:
            fix = "If it is damaged, move it away to use the one before it."
        super().__init__(f"{self.problem} {fix}")


def can_set_aside(run: Path) -> bool:
    """A bucket cannot rename, and of several hosts only one may have found the fault."""
    return not bucket.remote(run) and jax.process_count() == 1


def set_aside(run: Path, step: int) -> Path:
    names = (run / FOLDER / f"{step}.damaged{number or ''}" for number in itertools.count())
    return (run / FOLDER / str(step)).rename(next(name for name in names if not name.exists()))


def saved_steps(run: Path) -> list[int]:
    numbered = [path for path in _listed(run) if path.name.isdecimal() and path.is_dir()]
    return sorted(int(path.name) for path in numbered if not bucket.remote(run) or (path / _COMMITTED).exists())


def has_weights(run: Path, step: int) -> bool:
    return bool(((bucket.remote(run) or run) / FOLDER / str(step) / "params").exists())


def _listed(run: Path) -> list[Any]:
    folder = (bucket.remote(run) or run) / FOLDER
    return list(folder.iterdir()) if folder.is_dir() else []


def save(
    run: Path,
    step: int,
    learner: Learner,
    slots: Any,
    log_sizes: dict[str, int],
    keep: int,
    sampled: int = 0,
    is_evaluated: bool = True,
    afterwards: Callable[[], None] = lambda: None,
    best: int | None = None,
) -> Callable[[], None]:
    """Start to write a checkpoint. Once it is whole, the first host removes all but the newest `keep` and `best`.

    Returns a function that waits for all that, and raises what went wrong. The learner is read until then, so it
    must not be updated: a copy of it might fit neither the devices nor the host.
    """
    structure, arrays = codec.snapshot(slots)
    trees = {"params": by_path(learner.params), "optimizer": by_path(learner.opt_state), "slots": arrays}
    state = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "updates": learner.updates,
        "nonfinite_streak": learner.nonfinite_streak,
        "log_sizes": log_sizes,
        "sampled_tokens": sampled,
        "is_evaluated": is_evaluated,
        "slots": structure,
        "checksums": {name: checksums(tree) for name, tree in trees.items()},
    }
    state["checksum"] = _checksum_of(state)
    items = {name: transfer.save_arguments(tree) for name, tree in trees.items() if tree}
    hosts.on_first(lambda: make_room(run, trees))

    options = ocp.options.AsyncOptions(timeout_secs=_LONGEST_SAVE)
    checkpointer = ocp.AsyncCheckpointer(_handler({name: trees[name] for name in items}), async_options=options)
    transfer.silence_tracebacks()
    with _explained(run, step, "written") as path:
        checkpointer.save(path, args=ocp.args.Composite(state=ocp.args.JsonSave(state), **items))

    def finish() -> None:
        with _explained(run, step, "written"):
            checkpointer.close()
            if can_set_aside(run):
                _note_sizes(path)
            if hosts.is_first():
                _remove_old(run, keep, best)
                afterwards()

    pool = ThreadPoolExecutor(1, "jaxpo-save")
    finished = pool.submit(finish)
    pool.shutdown(wait=False)
    if any(isinstance(array, jax.Array) for array in arrays.values()):
        finished.result()  # a slot may update its own weights at any time
    return finished.result


def _note_sizes(path: Path) -> None:
    sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in path.rglob("*") if file.is_file()}
    (path / _SIZES).write_text(json.dumps(sizes))


def make_room(run: Path, arrays: Any) -> None:
    """Clear what a failed save left, and refuse to start one that cannot fit. Some file systems report no size."""
    _remove_unfinished(run)
    needed, disk = sum(array.nbytes for array in jax.tree.leaves(arrays)), shutil.disk_usage(run)
    require(
        bucket.remote(run) or not disk.total or needed < disk.free,
        f"The disk is full: a checkpoint of {run} needs {needed / 1e6:,.1f} MB, and {disk.free / 1e6:,.1f} MB is free. "
        f"{FREE_SOME_SPACE}",
    )


def _remove_unfinished(run: Path) -> None:
    for path in _listed(run):
        if not bucket.remote(run):
            if _UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path)
        elif path.name.isdecimal() and not (path / _COMMITTED).exists():
            path.rmtree()


def _remove_old(run: Path, keep: int, best: int | None) -> None:
    for old in (step for step in saved_steps(run)[:-keep] if step != best):
        # Marked first, so that a kill cannot leave half a checkpoint that passes for a whole one.
        if there := bucket.remote(run):
            (there / FOLDER / str(old) / _COMMITTED).unlink()
        else:
            (run / FOLDER / str(old)).rename(run / FOLDER / f"{old}.deleting")
    _remove_unfinished(run)


def restore(run: Path, step: int, like: Learner, mesh: Mesh) -> tuple[Learner, Any, dict[str, int]]:
    """The learner in the shapes and shardings of `like`, the slots' state on `mesh`, and the logs' sizes."""
    state = _read_state(run, step)
    params, opt_state = restore_params(run, step, like.params), _restore_like(run, step, "optimizer", like.opt_state)
    slots = restore_slots(run, step, mesh)
    return Learner(params, opt_state, state["updates"], state["nonfinite_streak"]), slots, state["log_sizes"]


def restore_slots(run: Path, step: int, mesh: Mesh, only: str | None = None) -> Any:
    """The state of every slot, or of the one with this name."""
    stored = _read_state(run, step)["slots"]
    nodes = codec.array_nodes(stored)
    shapes = {node["key"]: jax.ShapeDtypeStruct(node["shape"], node["dtype"]) for node in nodes}
    arrays = _restore(run, step, "slots", {node["key"]: _placement(node, mesh) for node in nodes}, shapes)
    return codec.decode(stored if only is None else dict(stored["items"])[only], lambda node: arrays[node["key"]])


def sampled_tokens(run: Path, step: int) -> int:
    return _read_state(run, step)["sampled_tokens"]


def is_evaluated(run: Path, step: int) -> bool:
    """False if it was saved before the evaluation that follows its step had ended."""
    return _read_state(run, step).get("is_evaluated", True)


def restore_params(run: Path, step: int, like: Any) -> Any:
    return _restore_like(run, step, "params", like)


def read_params(run: Path, step: int, like: Any) -> Any:
    """The `Pieces` of a language model's weights. Each is checked once it has been read to its end."""
    saved = _read_state(run, step)["checksums"]["params"]
    _check_sizes(run, step, "params")

    def stream(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> Iterator[np.ndarray]:
        name, total = jax.tree_util.keystr(path, simple=True, separator="."), 0
        with _explained(run, step, "read") as folder:
            for piece in transfer.read_pieces(folder / "params", name, is_stacked(path)):
                total += sum_of_bits(piece)
                yield piece
        if total % MODULUS != saved[label(name, leaf.dtype)]:
            raise Unreadable(run, step, f"the array {name} in params is not what was saved")

    return jax.tree.map_with_path(lambda path, leaf: Pieces(stream(path, leaf)), like)


def _read_state(run: Path, step: int) -> dict[str, Any]:
    state = _read(run, step, "state", ocp.args.JsonRestore(), {})
    path = bucket.shown(run / FOLDER / str(step))
    version = state.get("format_version", FORMAT_VERSION)
    require(version <= FORMAT_VERSION, f"The checkpoint {path} has format version {version}. Upgrade jaxpo to read it.")
    if state.pop("checksum", None) != _checksum_of(state):
        raise Unreadable(run, step, "its state is not what was saved")
    return state


def _checksum_of(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _restore_like(run: Path, step: int, item: str, like: Any) -> Any:
    wanted = {
        name: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)
        for name, leaf in by_path(like).items()
    }
    found = _restore(run, step, item, wanted, by_path(like))
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])


def _restore(run: Path, step: int, item: str, wanted: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    saved = _read_state(run, step)["checksums"][item]
    if not wanted:
        return {}
    _check_sizes(run, step, item)
    found = _read(run, step, item, ocp.args.PyTreeRestore(restore_args=wanted), {item: shapes})
    for name, checksum in checksums(found).items():
        if saved.get(name, checksum) != checksum:
            raise Unreadable(run, step, f"the array {name} in {item} is not what was saved")
    return found


def _check_sizes(run: Path, step: int, item: str) -> None:
    """Orbax would find a short file too, but with pages of tracebacks. A kill may have come before this list."""
    path = run / FOLDER / str(step)
    try:
        sizes = json.loads((path / _SIZES).read_bytes())
    except (OSError, ValueError):
        return
    for name, size in sizes.items():
        if name.startswith(f"{item}/") and ((path / name).stat().st_size if (path / name).exists() else 0) < size:
            raise Unreadable(run, step, f"{name} is missing or cut short")


def _placement(node: dict[str, Any], mesh: Mesh) -> Any:
    """A slot's sharded array keeps its axes on the new mesh, where they exist and still divide it."""
    if "spec" not in node:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    spec = []
    for size, entry in zip(node["shape"], node["spec"], strict=False):
        axes = tuple(entry) if isinstance(entry, list) else (entry,)
        fits = set(axes) <= set(mesh.axis_names) and size % math.prod(mesh.shape[axis] for axis in axes) == 0
        spec.append(axes if fits else None)
    return ocp.ArrayRestoreArgs(sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def _handler(trees: dict[str, Any]) -> Any:
    """For these trees of arrays, or of their shapes."""
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name, arrays in trees.items():
        handler = transfer.handler(arrays)
        for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            registry.add(name, arguments, handler)
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


def _read(run: Path, step: int, item: str, arguments: Any, shapes: dict[str, Any]) -> Any:
    with _explained(run, step, "read") as path, ocp.Checkpointer(_handler(shapes)) as checkpointer:
        return checkpointer.restore(path, args=ocp.args.Composite(**{item: arguments}))[item]


@contextlib.contextmanager
def _explained(run: Path, step: int, verb: str) -> Iterator[Any]:
    """The checkpoint's folder, and one message for whatever goes wrong with it."""
    path = (bucket.remote(run) or run.resolve()) / FOLDER / str(step)
    try:
        yield path
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises even the bare class
        if isinstance(error.__cause__, MemoryError | jax.errors.JaxRuntimeError):
            raise error.__cause__ from None
        reason = first_line(error.__cause__ or error)[:300]
        if verb == "read":
            raise Unreadable(run, step, reason) from error
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)  # the writes not yet begun
        # The system's own words come last in a long message.
        reasons = (text for text in map(os.strerror, errno.errorcode) if text in f"{error} {error.__cause__}")
        reason = max(reasons, key=len, default=reason).rstrip(".")
        raise InputError(f"The checkpoint {path} could not be written: {reason}. Earlier ones are kept.") from error
