"""The optax transformation of each optimizer: AdamW, SGD, or any that a function returns."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpo.errors import require
from jaxpo.usercode import Function, name_of, parameters_of

_UNDECAYED = r"norm|bias|log_rate|\.scale\b"
_MUON_RMS = 0.2  # of Adam's usual update, so that Adam's learning rate suits it (arXiv 2502.16982)


@dataclasses.dataclass(frozen=True)
class Ready:
    """A transformation that was given as it is, as a function like any other optimizer."""

    transformation: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.transformation


def muon(learning_rate: Any, weight_decay: Any, b1: Any, b2: Any, eps: Any) -> optax.GradientTransformation:
    """Muon for the layers' matrices, and AdamW for the embeddings, the heads, the routers and every vector."""

    def axes(path: tuple[Any, ...], weight: jax.Array) -> Any:
        is_matrix = weight.ndim >= 2 and not re.search(
            "embed|head|router|convolution|delta_(write|fade)", jax.tree_util.keystr(path)
        )
        return optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2) if is_matrix else None

    orthogonal = optax.contrib.muon(
        1.0,
        adam_b1=b1,
        adam_b2=b2,
        eps=eps,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
        consistent_rms=_MUON_RMS,
    )
    decay = optax.add_decayed_weights(-weight_decay, _decayed)  # the updates have their sign already
    return optax.chain(orthogonal, decay, optax.scale(learning_rate))


def takes_learning_rate(optimizer: str | Function) -> bool:
    return isinstance(optimizer, str) or "learning_rate" in parameters_of(optimizer)


def transformation(
    optimizer: str | Function, grad_norm: Any, *, lr: Any, head_lr: Any, max_norm: Any, weight_decay: Any, **adam: Any
) -> optax.GradientTransformationExtraArgs:
    """The step already has the gradient's norm, for its metrics."""
    clip = optax.scale(jnp.where(grad_norm > max_norm, max_norm / grad_norm, 1))

    def scaled(of_head: Any, of_rest: Any) -> optax.GradientTransformation:
        def scale(path: tuple[Any, ...], update: jax.Array) -> jax.Array:
            return (of_head if "scalar_head" in jax.tree_util.keystr(path) else of_rest) * update

        return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale, updates))

    # The names are the keys of the optimizer's state in a checkpoint.
    if optimizer in ("adamw", "sgd"):
        return optax.named_chain(
            ("clip", clip),
            ("adam", optax.scale_by_adam(**adam) if optimizer == "adamw" else optax.identity()),
            ("decay", optax.add_decayed_weights(weight_decay, _decayed)),
            ("rate", scaled(-head_lr, -lr)),
        )
    if isinstance(optimizer, str):
        own = muon(lr, weight_decay, **adam)
    else:
        own = optimizer(learning_rate=lr) if takes_learning_rate(optimizer) else optimizer()
        is_optax = isinstance(own, optax.GradientTransformation)
        require(is_optax, f"--optimizer {name_of(optimizer)} must return an optax transformation, not {own!r:.60}.")
    head = scaled(jnp.where(lr > 0, head_lr / lr, 0), 1)
    return optax.named_chain(("clip", clip), ("own", _layer_by_layer(own)), ("head", head))


def _decayed(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: not re.search(_UNDECAYED, jax.tree_util.keystr(path)), params)


def _layer_by_layer(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Show it each layer's weights apart. In a stack, it would take a norm's scales for a matrix, and mix layers."""
    general = optax.with_extra_args_support(inner)

    def init(params: Any) -> Any:
        return _without_keys(general.init(unstacked(params)))

    def update(updates: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        like = jax.eval_shape(general.init, unstacked(params))
        state = jax.tree.map(
            lambda own, leaf: jax.random.wrap_key_data(own, dtype=leaf.dtype) if _is_key(leaf) else own, state, like
        )
        found, state = general.update(unstacked(updates), state, unstacked(params), **extra)
        stacked = jax.tree.map(lambda _, own: jnp.stack(own) if isinstance(own, list) else own, updates, found)
        return stacked, _without_keys(state)

    return optax.GradientTransformationExtraArgs(init, update)


def _without_keys(state: Any) -> Any:
    """A checkpoint holds a random key as its numbers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unstacked(params: Any, layers_of: Any = list) -> Any:
    """With a list in place of each of the decoder's stacks of layers."""

    def apart(path: tuple[Any, ...], weight: Any) -> Any:
        is_stack = len(path) == 2 and path[0] == jax.tree_util.DictKey("layers")
        return layers_of(weight) if is_stack else weight

    return jax.tree.map_with_path(apart, params)
