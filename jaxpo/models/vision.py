"""A camera's encoder, as in Diffusion Policy: a ResNet with group norms, and a spatial softmax (arXiv 1509.06113).

Axes: N images of Y by X pixels, and F features.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

if TYPE_CHECKING:
    from jaxtyping import Array, Float, UInt8

RESNETS = {"tiny": (16, 2, 1), "small": (32, 4, 1), "large": (64, 4, 2)}  # channels, stages, blocks; large is ResNet-18
KEYPOINT_FEATURES = 64
_KEYPOINTS, _CHANNELS_IN_A_GROUP, _CROP = 32, 16, 0.9


@dataclasses.dataclass(frozen=True)
class Cameras:
    """A policy's cameras, whose images all have one size, and the ResNet that each of them has.

    Attributes:
        channels: Of the first stage. Each later one has twice as many.
        blocks: In each stage.
    """

    count: int
    height: int
    width: int
    channels: int
    stages: int
    blocks: int

    @property
    def crop(self) -> tuple[int, int]:
        """What the network sees of an image: 76 pixels of 84 and 216 of 240, as in Robomimic."""
        return round(_CROP * self.height), round(_CROP * self.width)

    @property
    def features(self) -> int:
        return self.channels * 2 ** (self.stages - 1)

    def cropped(
        self, images: UInt8[np.ndarray, "*N Y X 3"], corners: Float[np.ndarray, "*N 2"] | float = 0.5
    ) -> UInt8[np.ndarray, "*N y x 3"]:
        """`corners` place each crop, from 0 at the top left up to 1 at the bottom right. By default it is central."""
        height, width = self.crop
        choices = np.array([self.height - height, self.width - width]) + 1
        starts = np.broadcast_to(corners * choices, (*images.shape[:-3], 2)).astype(int)
        crops = np.empty((*images.shape[:-3], height, width, 3), np.uint8)
        for index in np.ndindex(images.shape[:-3]):
            top, left = starts[index]
            crops[index] = images[index][top : top + height, left : left + width]
        return crops


class _Convolution(nnx.Module):
    """With its norm. A batch norm would tie a row's result to its batch, and could not be averaged like weights."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            dtype=jnp.dtype(dtype),
            kernel_init=nnx.initializers.variance_scaling(2.0, "fan_out", "normal"),
            rngs=rngs,
        )
        self.norm = nnx.GroupNorm(outputs, outputs // _CHANNELS_IN_A_GROUP, epsilon=1e-5, rngs=rngs)

    def __call__(self, x: Float[Array, "N Y X I"]) -> Float[Array, "N y x F"]:
        return self.norm(self.convolution(x))


class _Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: str, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first = _Convolution(inputs, outputs, 3, stride, dtype, rngs)
        self.second = _Convolution(outputs, outputs, 3, 1, dtype, rngs)
        self.shortcut = None if inputs == outputs else _Convolution(inputs, outputs, 1, stride, dtype, rngs)

    def __call__(self, x: Float[Array, "N Y X I"]) -> Float[Array, "N y x F"]:
        skipped = x if self.shortcut is None else self.shortcut(x)
        return jax.nn.relu(skipped + self.second(jax.nn.relu(self.first(x))))


class CameraEncoder(nnx.Module):
    def __init__(self, cameras: Cameras, dtype: str, rngs: nnx.Rngs) -> None:
        widths = [cameras.channels * 2**stage for stage in range(cameras.stages) for _ in range(cameras.blocks)]
        pairs = zip([cameras.channels, *widths[:-1]], widths, strict=True)
        linear = functools.partial(nnx.Linear, precision="highest", rngs=rngs)
        self.stem = _Convolution(3, cameras.channels, 7, 2, dtype, rngs)
        self.blocks = nnx.List([_Block(inputs, outputs, dtype, rngs) for inputs, outputs in pairs])
        self.heat_maps = linear(cameras.features, _KEYPOINTS, use_bias=False)
        self.exit = linear(2 * _KEYPOINTS, KEYPOINT_FEATURES)

    def __call__(self, images: UInt8[Array, "N Y X 3"]) -> Float[Array, "N KEYPOINT_FEATURES"]:
        """Where things are, which is what the policy acts on."""
        points = spatial_softmax(self.heat_maps(self.feature_maps(images)))
        return jax.nn.relu(self.exit(points.reshape(len(images), -1)))

    def pooled(self, images: UInt8[Array, "N Y X 3"]) -> Float[Array, "N F"]:
        """The image's part of ReGuide's latent state."""
        return jax.nn.standardize(self.feature_maps(images).mean(axis=(1, 2)))

    def feature_maps(self, images: UInt8[Array, "N Y X 3"]) -> Float[Array, "N y x F"]:
        x = jax.nn.relu(self.stem(images / 127.5 - 1))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x


def spatial_softmax(maps: Float[Array, "N Y X K"]) -> Float[Array, "N K 2"]:
    """Each map's expected row and column, from -1 to 1."""
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in maps.shape[1:3]), indexing="ij"), axis=-1)
    return jnp.einsum("nyxk,yxd->nkd", jax.nn.softmax(maps, axis=(1, 2)), places, precision="highest")
