import collections
import dataclasses
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxpo import InputError, codec
from jaxpo.devices.mesh import make_mesh
from jaxpo.runs import checkpoint, checksums, transfer
from jaxpo.training.optimizer import Optimizer
from jaxpo.training.step import Learner, by_path, init_learner
from tests import helpers


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Bank:
    hints: list


def on(devices):
    mesh = make_mesh({"fsdp": devices})
    numbers = jax.device_put(np.arange(8.0, dtype=np.float32), NamedSharding(mesh, PartitionSpec("fsdp")))
    return mesh, init_learner({"numbers": numbers}, Optimizer())


def round_trip(tmp_path, slots):
    mesh, learner = on(1)
    checkpoint.save(tmp_path, 1, learner, slots, {}, keep=1)()
    return checkpoint.restore(tmp_path, 1, learner, mesh)[1]


def test_plain_state_comes_back_with_its_types(tmp_path):
    slots = {
        "text": Bank(["caf\u00e9\n", {"type": "array"}]),
        (1, 2): Pair(None, (True, 2**70, 0.1 + 0.2, float("inf"))),
        3: [{1, 2}, frozenset("a"), collections.deque([1], maxlen=4), collections.Counter("aab")],
        "episode": helpers.episode(4, [1], [2], reward=0.5),
    }
    assert repr(round_trip(tmp_path, slots)) == repr(slots)


def test_arrays_come_back_with_their_dtypes(tmp_path):
    arrays = [np.array([1 / 3]), np.float64(1 / 3), np.array([2**40]), np.zeros((0, 3)), np.array(["a", "bc"])]
    arrays += [np.array([True]), jnp.ones(2, jnp.bfloat16), jnp.int32(3)]
    for found, expected in zip(round_trip(tmp_path, arrays), arrays, strict=True):
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("devices", [2, 1])
def test_a_checkpoint_restores_on_another_mesh_with_its_keys(tmp_path, devices):
    _, saved = on(4)
    key = jax.random.key(5)
    checkpoint.save(tmp_path, 3, saved._replace(updates=7), [key, saved.params["numbers"], 2.5], {"log": 9}, keep=1)()
    mesh, like = on(devices)
    learner, (restored_key, numbers, scalar), sizes = checkpoint.restore(tmp_path, 3, like, mesh)
    assert learner.params["numbers"].tolist() == numbers.tolist() == list(range(8))
    assert learner.params["numbers"].sharding == numbers.sharding == like.params["numbers"].sharding
    assert jax.random.uniform(restored_key) == jax.random.uniform(key)
    assert (learner.updates, scalar, sizes) == (7, 2.5, {"log": 9})


def test_large_arrays_are_stored_in_chunks_and_read_a_layer_at_a_time_with_their_checksums(tmp_path, monkeypatch):
    params = helpers.small_model(helpers.CUBE).params
    on_the_host = checksums.checksums(by_path(params))
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 1024)
    monkeypatch.setattr(checksums, "_WORTH_COMPILING", 1024)
    assert checksums.checksums(by_path(params)) == on_the_host
    checkpoint.save(tmp_path, 1, Learner(params, {}), None, {}, keep=1)()
    assert helpers.distance(checkpoint.restore_params(tmp_path, 1, params), params) == 0
    pieces = checkpoint.read_params(tmp_path, 1, params)
    np.testing.assert_array_equal(list(pieces["embedding"].stream), [params["embedding"]])
    np.testing.assert_array_equal(layers := list(pieces["layers"]["up"].stream), params["layers"]["up"])
    assert not np.shares_memory(layers[0].base, layers[1])


def test_orbax_copies_a_limited_number_of_bytes_from_the_devices_at_once(tmp_path, monkeypatch, caplog):
    from orbax.checkpoint._src.serialization import replica_slices

    batches, real = [], replica_slices.transfer_arrays_to_host
    monkeypatch.setattr(
        replica_slices,
        "transfer_arrays_to_host",
        lambda arrays, *rest, **more: batches.append(len(arrays)) or real(arrays, *rest, **more),
    )
    # Room for two of these arrays.
    monkeypatch.setattr(
        "orbax.checkpoint._src.handlers.pytree_checkpoint_handler._concurrent_bytes", lambda *_, **__: 80
    )
    checkpoint.save(tmp_path, 1, Learner({str(n): jnp.ones(8) for n in range(6)}, {}), None, {}, keep=1)()
    assert batches == [1, 2, 2, 1] and not caplog.text


def test_a_message_between_hosts_comes_back_with_its_types():
    arrays = [np.array([[1 / 3, np.nan]]).T, np.float32(2), np.ones(2, jnp.bfloat16), np.zeros((0, 3))]
    message = {1: Pair(b"\0\xff", float("nan")), "episode": helpers.episode(4, [1], [2]), ("\ud800",): arrays}
    assert repr(codec.from_bytes(codec.to_bytes(message))) == repr(message)


def test_state_that_could_not_be_restored_is_refused_with_its_path():
    class Local(NamedTuple):
        value: int

    with pytest.raises(InputError, match=r"state\.bank\.hints\[\] is a function"):
        codec.encode({"bank": Bank([lambda: 0])})
    with pytest.raises(InputError, match="top level"):
        codec.encode(Local(1))


@pytest.mark.parametrize("name", ["subprocess:Popen", "not_imported:Thing"])
def test_restoring_builds_only_records_that_are_already_defined(name):
    with pytest.raises(InputError, match="no such dataclass"):
        codec.decode({"type": "record", "class": name, "fields": {}}, None)


def test_only_the_newest_are_kept_and_leftovers_are_cleared(tmp_path):
    _, learner = on(1)
    (tmp_path / "checkpoints" / "10.orbax-checkpoint-tmp" / "params").mkdir(parents=True)
    assert checkpoint.saved_steps(tmp_path) == []
    for step in (8, 9, 10):
        checkpoint.save(tmp_path, step, learner, None, {}, keep=2)()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["10", "9"]


def test_a_newer_format_and_a_damaged_checkpoint_are_refused(tmp_path):
    mesh, learner = on(1)
    for step in (1, 2):
        checkpoint.save(tmp_path, step, learner, None, {}, keep=2)()
    path = tmp_path / "checkpoints" / "1" / "state" / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        checkpoint.restore(tmp_path, 1, learner, mesh)
    (tmp_path / "checkpoints" / "2" / "params" / "manifest.ocdbt").write_bytes(b"damaged")
    with pytest.raises(InputError, match="could not be read"):
        checkpoint.restore(tmp_path, 2, learner, mesh)
