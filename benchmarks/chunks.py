"""A diffusion policy's sampler for 64 environments at once, against one at a time."""

import argparse
import statistics
import sys
import time

import jax
import numpy as np
from runs import print_table

from jaxpo.control.stored import Interface, Policy
from jaxpo.control.trajectories import Scale
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.diffusion import SIZES, PolicyNetwork, PolicyShape

ENVIRONMENTS, OBSERVATION, ACTION = 64, 39, 4  # Meta-World's sizes
LEAST_SPEED_UP = 5.0


def seconds_per_chunk(policy: Policy, at_once: int, repeats: int) -> float:
    """From observations in NumPy to actions in NumPy, after a round that compiles."""
    observations = np.random.default_rng(0).normal(size=(ENVIRONMENTS // at_once, at_once, 2, OBSERVATION))
    key, rounds = jax.random.key(0), []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        for batch in observations:
            policy(batch, key)
        rounds.append((time.perf_counter() - started) / ENVIRONMENTS)
    return statistics.median(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats, table, speed_ups = parser.parse_args().repeats, [], {}
    scales = [Scale(np.zeros(size, np.float32), np.ones(size, np.float32)) for size in (OBSERVATION, ACTION)]
    for name, size in SIZES.items():
        network = PolicyNetwork(PolicyShape(OBSERVATION, ACTION, 2, 16, *size), "float32", make_mesh({}))
        interface = Interface(network.shape, *scales, ())
        policy = Policy(network, interface, network.random_params(jax.random.key(0)), 8, 20)
        alone, together = (seconds_per_chunk(policy, at_once, repeats) for at_once in (1, ENVIRONMENTS))
        speed_ups[name] = alone / together
        table.append([name, f"{1e3 * alone:.2f}", f"{1e3 * together:.2f}", f"{speed_ups[name]:.1f}"])
    print_table(["Policy", "One at a time, ms a chunk", "64 at once, ms a chunk", "Times as fast"], table)
    if min(speed_ups.values()) < LEAST_SPEED_UP:
        sys.exit(f"Missed the target of {LEAST_SPEED_UP} times.")


if __name__ == "__main__":
    main()
