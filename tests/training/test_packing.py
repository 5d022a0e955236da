import dataclasses

import numpy as np
import pytest

import jaxpo
from jaxpo.training.packing import pack, real_lengths
from tests import helpers


def batch_of(prompts, lengths, limit=None):
    episodes = [helpers.episode(g, [g + 1] * p, [7] * n) for g, p in enumerate(prompts) for n in lengths[g]]
    return jaxpo.to_batch(episodes, limit)


def with_opening(batch, length):
    return dataclasses.replace(batch, prompts=tuple((*range(length), *prompt) for prompt in batch.prompts))


def packed(batch, shards=1, tokens=8192, **options):
    return pack(batch, real_lengths(batch), shards, tokens, **options)


@pytest.mark.parametrize("seed", range(40))
def test_each_target_is_packed_once_and_sees_exactly_its_own_sequence(seed):
    rng, paired = np.random.default_rng(seed), seed % 4 == 0
    sizes = [2] * rng.integers(1, 9) if paired else rng.integers(1, 9, rng.integers(1, 7))
    batch = helpers.random_batch(seed, sizes, longest=int(rng.choice([1, 8, 70])))
    if paired:
        batch = dataclasses.replace(batch.take(np.argsort(batch.group)), paired=True)
    if seed % 3 == 1:
        batch = with_opening(batch, 20)
    batch.mask[rng.random(len(batch.mask)) < 0.2] = False
    options = {"micro_batch_size": [None, 1, 3][seed % 3], "tight_view": seed % 5 == 0}
    packing = packed(batch, int(rng.choice([1, 2, 4])), int(rng.choice([64, 1024])), **options)

    tokens, (position, end), source, targets = packing.packed
    assert targets.count.sum() == batch.mask.sum() and not targets.count[packing.used :].any()
    for pack_index in np.ndindex(targets.count.shape):
        for target in range(targets.count[pack_index]):
            row, column = packing.rows[pack_index][packing.line[pack_index][target]], packing.column[pack_index][target]
            seen = np.flatnonzero(end[pack_index][: source[pack_index][target] + 1] > source[pack_index][target])
            assert tokens[pack_index][seen].tolist() == [*batch.prompts[row], *batch.tokens[row, :column]]
            assert position[pack_index][seen].tolist() == list(range(len(seen))) and column < packing.width
            assert targets.token[pack_index][target] == batch.tokens[row, column]
    values = rng.normal(size=batch.mask.shape) * batch.mask
    np.testing.assert_array_equal(packing.unpack(packing.of_tokens(values)[: packing.used], values.shape), values)
    if paired:
        chosen, rejected = packing.rows.reshape(-1, 2).T
        assert ((chosen % 2 == 0) & (rejected == chosen + 1) | (chosen < 0) & (rejected < 0)).all()


def test_a_group_shares_one_copy_of_its_prompt():
    assert packed(batch_of([128, 128], [[64] * 8] * 2)).line.shape == (1, 1, 1280)


def test_groups_share_one_copy_of_a_system_prompt():
    packing = packed(with_opening(batch_of([9] * 8, [[24]] * 8), 500))
    assert packing.line.shape == (1, 1, 768) and (packing.packed.spans.position == 499).sum() == 1


def test_the_last_micro_batch_is_not_mostly_padding():
    rng, needed, computed = np.random.default_rng(0), 0, 0
    for _ in range(30):
        batch = batch_of([90] * 4, rng.integers(100, 300, (4, 8)).clip(max=256), 256)
        lengths = real_lengths(batch) * (batch.group == 0)
        packing = pack(batch, lengths, 1, 1536)
        needed, computed = needed + 89 + lengths.sum(), computed + packing.used * packing.line.shape[-1]
    assert computed < 1.3 * needed


def test_no_micro_batch_runs_if_every_row_is_left_out():
    batch = batch_of([90] * 4, [[256] * 8] * 4, 256)
    packing = pack(batch, np.zeros(32, int), 1, 1536)
    assert packing.used == 0 and packing.line.shape == packed(batch, 1, 1536).line.shape


def test_the_tokens_computed_follow_the_real_lengths_not_the_longest():
    lengths = np.random.default_rng(0).geometric(1 / 60, (64, 1))
    packing = packed(batch := batch_of([40] * 64, lengths), tokens=1024)
    assert packing.used * 1024 < 1.2 * (lengths + 39).sum() < 0.5 * 64 * (40 + batch.mask.shape[1])


@pytest.mark.parametrize(("shards", "tokens"), [(1, 1536), (4, 8192)])
def test_steps_of_uneven_lengths_take_few_shapes(shards, tokens):
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(50):
        batch = batch_of(rng.integers(60, 180, 4), rng.integers(20, 400, (4, 8)).clip(max=256), 256)
        packing = packed(batch, shards, tokens)
        shapes.add((packing.line.shape, packing.rows.shape, packing.width))
    assert len(shapes) <= 3


def test_a_micro_batch_size_bounds_the_pack():
    assert packed(batch_of([16, 16], [[32] * 4] * 2), micro_batch_size=2).line.shape == (4, 1, 16 + 2 * 32)


def test_many_short_rows_fill_one_pack():
    assert packed(batch_of([8] * 300, [[3]] * 300)).line.shape == (1, 1, 3072)
