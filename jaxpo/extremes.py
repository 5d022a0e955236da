"""Metrics that are logged as their largest or smallest value, where any other is logged as its mean."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Max(NamedTuple):
    """Among a loss's metrics: log the largest of these values over the step's trained tokens, rows or pairs."""

    values: Any


class Min(NamedTuple):
    """Among a loss's metrics: log the smallest of these values over the step's trained tokens, rows or pairs."""

    values: Any


def is_extreme(metric: Any) -> bool:
    return isinstance(metric, Max | Min)


def unwrapped(metric: Any) -> Any:
    return metric.values if is_extreme(metric) else metric


def over(metric: Max | Min, counts: Any) -> Max | Min:
    """The extreme of those values that count."""
    values = jnp.asarray(metric.values, jnp.float32).reshape(counts.shape)
    if isinstance(metric, Max):
        return Max(jnp.where(counts, values, -jnp.inf).max())
    return Min(jnp.where(counts, values, jnp.inf).min())


def of_all(metrics: Iterable[Max | Min]) -> float:
    first, *rest = metrics
    return (max if isinstance(first, Max) else min)(float(metric.values) for metric in (first, *rest))


def starting_totals(shapes: Any) -> Any:
    """What `added` starts from."""

    def start(shape: Any) -> Any:
        if is_extreme(shape):
            return type(shape)(jnp.float32(-jnp.inf if isinstance(shape, Max) else jnp.inf))
        return jnp.zeros_like(shape)

    return jax.tree.map(start, shapes, is_leaf=is_extreme)


def added(totals: Any, shares: Any) -> Any:
    def add(total: Any, share: Any) -> Any:
        if isinstance(total, Max):
            return Max(jnp.maximum(total.values, share.values))
        return Min(jnp.minimum(total.values, share.values)) if isinstance(total, Min) else total + share

    return jax.tree.map(add, totals, shares, is_leaf=is_extreme)


def over_devices(shares: Any, axis_name: str) -> Any:
    def combine(share: Any) -> Any:
        if isinstance(share, Max):
            return jax.lax.pmax(share, axis_name)
        return jax.lax.pmin(share, axis_name) if isinstance(share, Min) else jax.lax.psum(share, axis_name)

    return jax.tree.map(combine, shares, is_leaf=is_extreme)
