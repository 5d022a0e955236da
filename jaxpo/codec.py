"""Values as JSON and arrays, without pickle: slot state for a checkpoint, and messages between hosts.

State may change its structure from step to step (None, then a batch), so the JSON describes it in full.
"""

import base64
import collections
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxpo.errors import InputError, require
from jaxpo.usercode import find_imported

Record = TypeVar("Record", bound=type)

# Stored under these names, not their modules', so that moving a class does not strand a checkpoint.
_OWN: dict[str, type] = {}
_METHODS = "jaxpo.methods."  # the classes there need no mark, so that a copy of a method works as it is
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}


def stored_by_name(cls: Record) -> Record:
    """Mark a class that state may hold. Its name is then part of the checkpoint format, but not its file."""
    assert _OWN.setdefault(f"jaxpo:{cls.__name__}", cls) is cls, f"two classes are stored as {cls.__name__}"
    return cls


def encode(state: Any) -> tuple[Any, dict[str, Any]]:
    """A JSON value, and the arrays that it refers to by key."""
    arrays: dict[str, Any] = {}

    def visit(value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return _encode_array(value, arrays, path)
        if kind is bytes:
            return {"type": "bytes", "base64": base64.b64encode(value).decode()}
        if kind is list and _are_numbers(value):
            return list(value)
        if kind is list:
            return [visit(item, f"{path}[]") for item in value]
        if kind in _SEQUENCES.values():
            return {"type": kind.__name__, "items": visit(list(value), path)}
        if kind is collections.deque:
            return {"type": "deque", "items": visit(list(value), path), "maxlen": value.maxlen}
        if kind in _MAPPINGS.values():
            items = [[visit(key, path), visit(item, f"{path}.{key}")] for key, item in value.items()]
            return {"type": kind.__name__, "items": items}
        if dataclasses.is_dataclass(kind) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            fields = {name: visit(getattr(value, name), f"{path}.{name}") for name in _fields(kind)}
            return {"type": "record", "class": _class_name(kind, path), "fields": fields}
        raise InputError(
            f"{path} is a {kind.__name__}, which can be neither saved nor sent to another host. State is made of "
            "arrays, numbers, text, bytes, lists, tuples, sets, deques, dicts, named tuples and dataclasses."
        )

    return visit(state, "state"), arrays


def snapshot(state: Any) -> tuple[Any, dict[str, Any]]:
    """`encode`, with copies of the NumPy arrays, which the next step may change in place."""
    structure, arrays = encode(state)
    return structure, {key: array.copy() if isinstance(array, np.ndarray) else array for key, array in arrays.items()}


def decode(node: Any, array_for: Callable[[dict[str, Any]], Any]) -> Any:
    """The inverse of `encode`. `array_for` is given the JSON that describes a stored array."""
    if isinstance(node, list):
        return list(node) if _are_numbers(node) else [decode(item, array_for) for item in node]
    if not isinstance(node, dict):
        return node
    kind = node["type"]
    if kind == "array":
        return _decode_array(node, array_for)
    if kind == "bytes":
        return base64.b64decode(node["base64"])
    if kind == "record":
        return _build(node["class"], {name: decode(value, array_for) for name, value in node["fields"].items()})
    items = decode(node["items"], array_for)
    if kind == "deque":
        return collections.deque(items, node["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _SEQUENCES[kind](items)


def to_bytes(value: Any) -> bytes:
    structure, arrays = encode(value)
    contents = {key: base64.b64encode(np.asarray(array).tobytes()).decode() for key, array in arrays.items()}
    return json.dumps([structure, contents]).encode()


def from_bytes(message: bytes) -> Any:
    structure, contents = json.loads(message)

    def array_for(node: dict[str, Any]) -> np.ndarray:
        content = bytearray(base64.b64decode(contents[node["key"]]))
        return np.frombuffer(content, jnp.dtype(node["dtype"])).reshape(node["shape"])

    return decode(structure, array_for)


def array_nodes(node: Any) -> list[dict[str, Any]]:
    """The descriptions of the stored arrays."""
    if isinstance(node, dict) and node.get("type") == "array":
        return [node] if "key" in node else []
    if isinstance(node, list) and _are_numbers(node):
        return []
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [found for child in children for found in array_nodes(child)]


def _are_numbers(items: list[Any]) -> bool:
    """Episodes hold millions of tokens, too many to visit one by one."""
    return set(map(type, items)) <= {int, float}


def _encode_array(value: Any, arrays: dict[str, Any], path: str) -> dict[str, Any]:
    node: dict[str, Any] = {"type": "array", "kind": "scalar" if isinstance(value, np.generic) else "numpy"}
    if isinstance(value, jax.Array):
        require(not value.is_deleted(), f"{path} holds weights that an update has since used up. Keep a copy instead.")
        node["kind"] = "jax"
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            node["generator"], value = str(jax.random.key_impl(value)), jax.random.key_data(value)
        if isinstance(value.sharding, NamedSharding):
            node["spec"] = list(value.sharding.spec)
    is_plain = value.dtype.kind not in "OSMm" and value.dtype.names is None and value.dtype.isnative
    require(is_plain, f"{path} is an array of {value.dtype}, which a checkpoint cannot hold. Use a list.")
    is_text = value.dtype.kind == "U"
    node |= {"dtype": value.dtype.str if is_text else value.dtype.name, "shape": list(value.shape)}
    if is_text or value.size == 0:  # Orbax stores neither
        return node | {"values": value.tolist()}
    key = f"array_{len(arrays)}"
    arrays[key] = value if "spec" in node else np.asarray(value)
    return node | {"key": key}


def _decode_array(node: dict[str, Any], array_for: Callable[[dict[str, Any]], Any]) -> Any:
    value = array_for(node) if "key" in node else np.array(node["values"], node["dtype"]).reshape(node["shape"])
    if node["kind"] != "jax":
        return np.asarray(value)[()] if node["kind"] == "scalar" else np.asarray(value)
    value = jnp.asarray(value)
    return jax.random.wrap_key_data(value, impl=node["generator"]) if "generator" in node else value


def _fields(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else list(cls._fields)


def _class_name(cls: type, path: str) -> str:
    if cls in _OWN.values() or cls.__module__.startswith(_METHODS):
        return f"jaxpo:{cls.__name__}"
    name = f"{cls.__module__}:{cls.__qualname__}"
    require(
        _find_class(name),
        f"{path} is a {cls.__name__}, which another process could not find. Define it at the top level of its file.",
    )
    return name


def _find_class(name: str) -> Any:
    """Only among modules that are already imported: reading a checkpoint never runs code."""
    if name.startswith("jaxpo:") and name not in _OWN and (own := _search(_METHODS, name)):
        _OWN[name] = own
    found = _OWN.get(name) or find_imported(name)
    if found is None and name.startswith("jaxpo."):  # it was stored by its file, which has moved since
        found = _search("jaxpo.", name)
    return found if isinstance(found, type) else None


def _search(package: str, name: str) -> type | None:
    """The only class of this name that the package's imported modules define."""
    found = []
    for module in [module for module in sys.modules if module.startswith(package)]:
        value = vars(sys.modules[module]).get(name.partition(":")[2])
        if isinstance(value, type) and value.__module__ == module:
            found.append(value)
    return found[0] if len(found) == 1 else None


def _build(name: str, fields: dict[str, Any]) -> Any:
    cls = _find_class(name)
    if name in _OWN:
        return cls(**fields)
    is_record = cls is not None and (
        dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )
    require(is_record, f"The checkpoint holds a {name}, but no such dataclass or named tuple is defined now.")
    require(_fields(cls) == list(fields), f"The fields of {name} have changed; the checkpoint has {', '.join(fields)}.")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    instance = object.__new__(cls)
    for field, value in fields.items():
        object.__setattr__(instance, field, value)
    return instance
