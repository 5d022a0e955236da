"""Check that every host runs the same. One that differs would leave the others waiting, or train on something else."""

import threading
import zlib
from collections.abc import Mapping, Sequence

import jax

from jaxpo.devices import hosts
from jaxpo.errors import flag, require
from jaxpo.identity.parts import SOURCE
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.record import FINGERPRINTED, Arguments, versions

_PER_HOST = ("host_id", "coordinator", "quiet", "reward_threads", "reference_cache", "profile")


def shared_by_hosts(
    arguments: Arguments, fingerprints: Mapping[str, str], code: Mapping[str, str], dependencies: Mapping[str, str]
) -> dict[str, object]:
    """What must be the same on every host, under names for messages."""
    contents = {name: fingerprints.get(role) for name, role in FINGERPRINTED.items()}
    shared = {flag(name): value for name, value in (arguments | contents).items() if name not in _PER_HOST}
    shared |= {name: digest for name, digest in code.items() if name.startswith(SOURCE)}
    shared |= {f"the content of {label}": digest for label, digest in dependencies.items()}
    return shared | {f"the version of {name}": versions()[name] for name in ("jaxpo", "jax")}


def require_same(by_host: Sequence[dict[str, object]]) -> None:
    first = by_host[0]
    for host, own in enumerate(by_host):
        differing = [name for name in first | own if first.get(name) != own.get(name)]
        require(not differing, f"Hosts 0 and {host} differ in {', '.join(differing)}. Give every host the same.")


def sync_hosts(step: int, episodes: Sequence[Episode], terminated: threading.Event) -> bool:
    """Whether any host was asked to stop. Before anything is saved, check that all have trained on the same."""
    seen = repr([(e.id, e.group, e.length, e.reward, e.excluded) for e in episodes]) if jax.process_count() > 1 else ""
    asked, digests = zip(*hosts.gather((terminated.is_set(), zlib.crc32(seen.encode()))), strict=True)
    require(
        len(set(digests)) == 1,
        f"The hosts had different episodes or rewards at step {step}. Every host runs each slot, so a slot must take "
        "its randomness from ctx.key, and leave calls to outside services to a --reward.",
    )
    if any(asked):
        terminated.set()
    return any(asked)
