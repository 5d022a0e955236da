"""Equal completions are computed once, and no loss can tell."""

import dataclasses

import numpy as np
import pytest

from jaxpo import Term, losses, reductions
from jaxpo.models import cost
from jaxpo.training import copies, forward
from jaxpo.training.packing import real_lengths
from tests import helpers

ROWS = np.array([0, 1, 0, 2, 3, 3, 4, 5, 3, 6, 7, 7, 1, 0])


def above_the_mean(logp, advantage, mask):
    """It mixes rows, so it would notice a missing one."""
    return advantage * (logp - logp.mean(where=mask)) ** 2


def first_rows_weigh_more(mask):
    return mask / (1 + np.arange(len(mask)) // 8)[:, None] / mask.sum()


def with_copies(seed=0):
    """Copies have advantages of their own, as under a noisy judge."""
    rng = np.random.default_rng(seed)
    batch = helpers.random_batch(seed)
    batch = batch.with_columns(old_logp=rng.normal(-4.6, 0.3, batch.mask.shape)).take(ROWS)
    return dataclasses.replace(batch, max_new_tokens=8).with_columns(advantage=rng.normal(size=len(ROWS)))


def unsearched(batch):
    return dataclasses.replace(batch, max_new_tokens=None)


def targets_computed(model, batch, terms):
    return forward.pack_loss(model.architecture, batch, terms, 1, None, 1)[1].micro_batches.packed.targets.count.sum()


@pytest.mark.parametrize(
    ("terms", "mesh", "micro_batch_size"),
    [
        ([Term("policy", losses.grpo, reduction=reductions.group_mean), Term("mixed", above_the_mean)], {}, None),
        ([Term("policy", losses.grpo, reduction=first_rows_weigh_more)], {}, 1),
        ([Term("policy", losses.gspo)], helpers.CUBE, None),
    ],
)
def test_the_loss_its_metrics_and_its_gradient_stay_the_same(terms, mesh, micro_batch_size):
    model, batch = helpers.small_model(mesh), with_copies()
    assert targets_computed(model, batch, terms) < targets_computed(model, unsearched(batch), terms) == batch.mask.sum()
    expected = helpers.loss_and_gradient(helpers.small_model(), unsearched(batch), terms)
    helpers.assert_close(helpers.loss_and_gradient(model, batch, terms, micro_batch_size), expected, atol=2e-6)


def test_every_copy_is_given_its_log_probabilities():
    model, batch = helpers.small_model(), with_copies()
    helpers.assert_close(helpers.logp(model, batch), helpers.logp(model, unsearched(batch)), atol=2e-6)


@pytest.mark.parametrize("field", ["tokens", "temperature", "stop_banned", "support", "group", "prompts", "column"])
def test_a_row_that_differs_in_anything_is_no_copy(field):
    batch = with_copies()
    batch = dataclasses.replace(batch, support=np.zeros(batch.mask.shape, np.int32))
    lengths, column = real_lengths(batch), batch.columns["old_logp"]
    assert copies.originals(batch, lengths, [column]).tolist() == [ROWS.tolist().index(row) for row in ROWS]
    if field == "prompts":
        batch = dataclasses.replace(batch, prompts=(*batch.prompts[:-1], (*batch.prompts[-1], 1)))
    else:
        (column if field == "column" else getattr(batch, field))[-1] += True
    assert copies.originals(batch, lengths, [column])[-1] == len(ROWS) - 1


@pytest.mark.parametrize("seed", range(5))
def test_a_packs_arithmetic_is_that_of_its_prompts_and_distinct_completions(seed):
    config = dataclasses.replace(helpers.SMALL, window=5, sliding_layers=(0,))
    model, distinct = helpers.small_model(), helpers.random_batch(seed)
    lengths = real_lengths(distinct)
    groups = [np.flatnonzero(distinct.group == group) for group in range(3)]
    expected = cost.forward_flops(config, [(len(distinct.prompts[g[0]]) - 1, lengths[g].tolist()) for g in groups])
    stack = forward.pack_loss(model.architecture, with_copies(seed), [Term("policy", losses.grpo)], 1, None, 1)[1]
    assert (
        forward._flops(dataclasses.replace(model.architecture, config=config), stack.micro_batches.packed) == expected
    )
