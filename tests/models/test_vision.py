import jax
import numpy as np
import pytest
from flax import nnx

from jaxpo.models.vision import RESNETS, CameraEncoder, Cameras, spatial_softmax


def test_the_spatial_softmax_gives_each_maps_expected_place():
    maps = np.zeros((1, 3, 5, 3), np.float32)
    maps[0, 0, 4, 0] = maps[0, 2, 0, 1] = maps[0, 2, 2, 1] = 50
    np.testing.assert_allclose(spatial_softmax(maps)[0], [[-1, 1], [1, -0.5], [0, 0]], atol=1e-6)


def test_crops_have_robomimics_sizes_and_reach_every_corner():
    assert [Cameras(1, side, side, *RESNETS["tiny"]).crop[0] for side in (84, 240)] == [76, 216]
    cameras = Cameras(1, 20, 40, *RESNETS["tiny"])
    images = np.random.default_rng(0).integers(256, size=(2, 20, 40, 3), dtype=np.uint8)
    np.testing.assert_array_equal(cameras.cropped(images), images[:, 1:19, 2:38])
    crops = cameras.cropped(images, np.array([[0, 0.999], [0.999, 0]]))
    np.testing.assert_array_equal(crops, [images[0, :18, 4:], images[1, 2:, :36]])


@pytest.mark.slow
def test_the_large_encoder_is_transformers_resnet18_with_group_norms():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    theirs = transformers.ResNetModel(config)
    ours = nnx.eval_shape(lambda: CameraEncoder(Cameras(1, 84, 84, *RESNETS["large"]), "float32", nnx.Rngs(0)))
    layers = [ours.stem, *(one for b in ours.blocks for one in (b.shortcut, b.first, b.second) if one is not None)]
    torch.manual_seed(0)
    for layer, peer in zip(layers, [m for m in theirs.modules() if hasattr(m, "normalization")], strict=True):
        peer.normalization = torch.nn.GroupNorm(peer.convolution.out_channels // 16, peer.convolution.out_channels)
        scale, bias = (torch.nn.init.normal_(part).detach().numpy() for part in peer.normalization.parameters())
        layer.norm.scale, layer.norm.bias = nnx.Param(scale), nnx.Param(bias)
        layer.convolution.kernel = nnx.Param(peer.convolution.weight.detach().numpy().transpose(2, 3, 1, 0))
    images = np.random.default_rng(0).integers(256, size=(2, 76, 76, 3), dtype=np.uint8)
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1)
    maps, pooled = jax.jit(lambda images: (ours.feature_maps(images), ours.pooled(images)))(images)
    np.testing.assert_allclose(maps, expected.last_hidden_state.detach().permute(0, 2, 3, 1), atol=1e-3)
    normed = torch.nn.functional.layer_norm(expected.pooler_output.flatten(1), (512,))
    np.testing.assert_allclose(pooled, normed.detach(), atol=1e-3)
