"""The same tensors through TRL's own trainer methods, with the model and the trainer's settings stubbed."""

import collections
import functools
import importlib
import inspect
import os
import types
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import advantages, losses, reductions
from jaxpo.usercode import inputs_of

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
trl = pytest.importorskip("trl")
torch = pytest.importorskip("torch")

rng = np.random.default_rng(0)
MASK = np.arange(5) < np.array([5, 2, 1, 4, 3, 5, 4, 2])[:, None]
LOGP, OLD, REF, SAMPLER = np.float32(-rng.uniform(0.1, 2, (4, *MASK.shape)) * MASK)
ADVANTAGE = np.float32(rng.normal(size=(8, 1)))
# A first column for a one-token prompt, which TRL's inputs hold and its log-probs do not.
WITH_PROMPT = np.pad(MASK, [(0, 0), (1, 0)]).astype(int)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


class Stub:
    """A trainer's `self` on one CPU: the given attributes, then the class's own methods, and None for the rest."""

    def __init__(self, trainer, **attributes):
        def same(x, **_):
            return x

        accelerator = SimpleNamespace(device="cpu", num_processes=1, process_index=0, sync_gradients=True)
        accelerator.gather = accelerator.gather_for_metrics = accelerator.reduce = same
        metrics = {"eval": collections.defaultdict(list)}
        vars(self).update(trainer=trainer, accelerator=accelerator, model=torch.nn.Identity().eval(), _metrics=metrics)
        vars(self).update(attributes)

    def __getattr__(self, name):
        found = inspect.getattr_static(self.trainer, name, None)
        return found.__get__(self) if isinstance(found, types.FunctionType | staticmethod) else None


def experimental(module, name):
    return getattr(importlib.import_module(f"trl.experimental.{module}"), name)


def assert_agree(ours, theirs, at, mask=True, value=True):
    """Two scalar functions of one array, in value and in gradient."""
    leaf = torch.tensor(at, requires_grad=True)
    expected = theirs(leaf)
    expected.backward()
    found, gradient = jax.jit(jax.value_and_grad(ours))(at)
    assert leaf.grad.any()
    np.testing.assert_allclose(gradient * np.array(mask), leaf.grad.numpy() * mask, rtol=2e-5, atol=1e-6)
    if value:
        np.testing.assert_allclose(found, expected.item(), rtol=2e-5, atol=1e-6)


def returning(logp):
    """A model whose fused head gives these log-probs."""
    zeros = torch.zeros(logp.shape)
    return lambda **_: SimpleNamespace(log_probs=logp, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())


def pair_mean(loss, logp, **settings):
    """The first half of the rows is chosen and the second rejected, as TRL lays them out."""
    given = {}
    for side, rows in (("chosen", slice(4)), ("rejected", slice(4, 8))):
        given |= {f"{side}_logp": (logp * MASK)[rows].sum(1), f"ref_{side}_logp": REF[rows].sum(1)}
        given[f"{side}_length"] = MASK[rows].sum(1)
    return loss(*(given[name] for name in inputs_of(loss)), **settings).mean()


def trl_dpo(loss_type, logp, **settings):
    trainer = Stub(
        trl.DPOTrainer,
        loss_types=[loss_type],
        loss_weights=[1.0],
        f_divergence_type="reverse_kl",
        precompute_ref_logps=True,
        **settings,
    )
    ids, ref = torch.tensor(WITH_PROMPT), torch.tensor(REF.sum(1))
    inputs = {"input_ids": ids, "completion_mask": ids, "ref_chosen_logps": ref[:4], "ref_rejected_logps": ref[4:]}
    return trainer._compute_loss(returning(logp), inputs, False)


@pytest.mark.parametrize(
    ("name", "loss_type"),
    [("dpo", "sigmoid"), ("hinge", "hinge"), ("ipo_normalized", "ipo"), ("dpo_normalized", "sigmoid_norm")],
)
def test_dpo_variants(name, loss_type):
    ours = functools.partial(pair_mean, getattr(losses, name), beta=0.7)
    assert_agree(ours, functools.partial(trl_dpo, loss_type, beta=0.7), LOGP, MASK)


def test_trls_robust_dpo_is_a_negative_smoothing_and_its_sigmoid_ignores_smoothing():
    robust = functools.partial(pair_mean, losses.dpo_smoothed, beta=0.7, label_smoothing=-0.2 / (1 - 2 * 0.2))
    assert_agree(robust, functools.partial(trl_dpo, "robust", beta=0.7, label_smoothing=0.2), LOGP, MASK)
    plain = functools.partial(pair_mean, losses.dpo, beta=0.7)
    assert_agree(plain, functools.partial(trl_dpo, "sigmoid", beta=0.7, label_smoothing=0.2), LOGP, MASK)


@pytest.mark.parametrize(
    ("name", "loss_type", "settings"), [("ipo", "ipo", {}), ("dpo_smoothed", "sigmoid", {"label_smoothing": 0.2})]
)
def test_summed_ipo_and_smoothed_dpo_are_cpos_formulas_on_log_ratios(name, loss_type, settings):
    trainer = Stub(experimental("cpo", "CPOTrainer"), loss_type=loss_type, alpha=0.0, beta=0.7, **settings)

    def theirs(logp):
        return trainer.cpo_loss(*(logp - torch.tensor(REF)).sum(1).chunk(2))[0].mean()

    assert_agree(functools.partial(pair_mean, getattr(losses, name), beta=0.7, **settings), theirs, LOGP, MASK)


LOGITS = np.float32(rng.normal(size=(8, 6, 3)))


def first_id_logp(logits):
    return jax.nn.log_softmax(logits)[:, :-1, 0]


def trl_on_logits(trainer, mask, logits):
    """Pairs whose every token is id 0, after a prompt of one."""
    batch = {}
    for side, completion in zip(("chosen", "rejected"), torch.tensor(mask).chunk(2), strict=True):
        attended = torch.cat([torch.ones(4, 1, dtype=torch.long), completion[:, 1:]], dim=1)
        batch |= {f"{side}_input_ids": 0 * completion, f"{side}_attention_mask": attended}
        batch[f"{side}_labels"] = torch.where(completion == 1, 0, -100)
    return trainer.get_batch_loss_metrics(lambda *_, **__: SimpleNamespace(logits=logits), batch)[0]


def test_simpo():
    settings = {"loss_type": "simpo", "alpha": 0.0, "cpo_alpha": 0.0, "label_smoothing": 0.0, "pad_token_id": 0}
    trainer = Stub(experimental("cpo", "CPOTrainer"), beta=2.5, simpo_gamma=0.3, **settings)
    assert_agree(
        lambda logits: pair_mean(losses.simpo, first_id_logp(logits), beta=2.5, gamma=0.3),
        functools.partial(trl_on_logits, trainer, WITH_PROMPT),
        LOGITS,
    )


def test_orpo_once_its_nll_is_averaged_over_tokens_as_in_trl():
    def ours(logits):
        logp = first_id_logp(logits)
        reweighed = reductions.token_mean(MASK[:4]) - reductions.sequence_mean(MASK[:4])
        return pair_mean(losses.orpo, logp, beta=0.7) + (reweighed * losses.sft(logp[:4])).sum()

    trainer = Stub(experimental("orpo", "ORPOTrainer"), beta=0.7, padding_value=0)
    assert_agree(ours, functools.partial(trl_on_logits, trainer, WITH_PROMPT), LOGITS)


@pytest.mark.parametrize("shift", [0.4, -0.4])
def test_kto(shift):
    settings = {"beta": 0.7, "desirable_weight": 1.3, "undesirable_weight": 0.6}
    label, baseline = np.arange(8) % 3 == 0, np.full((8, 1), shift)
    trainer = Stub(trl.KTOTrainer, loss_type="kto", calculate_KL=True, precompute_ref_logps=True, **settings)
    trainer._compute_kl_logps = lambda *_: torch.full((8,), shift - 3)
    inputs = {"input_ids": WITH_PROMPT, "completion_mask": WITH_PROMPT, "label": label, "ref_logps": REF.sum(1)}
    inputs = {name: torch.tensor(values) for name, values in inputs.items()} | {"ref_KL_logps": torch.full((8,), -3.0)}
    assert_agree(
        lambda logp: losses.kto(logp, REF, MASK, label[:, None], baseline, **settings).mean(),
        lambda logp: trainer._compute_loss(returning(logp), inputs, False),
        LOGP,
        MASK,
    )


def test_bradley_terry():
    trainer = Stub(trl.RewardTrainer, args=SimpleNamespace(center_rewards_coefficient=0.05))
    assert_agree(
        lambda score: losses.bradley_terry(score[:4, 0], score[4:, 0], center=0.05).mean(),
        lambda score: trainer.compute_loss(lambda **_: SimpleNamespace(logits=score), {}),
        ADVANTAGE,
    )


def trl_policy(logp, trainer=None, old=OLD, entropy=None, delta=None, corrected=False, **settings):
    defaults = {"loss_type": "dapo", "importance_sampling_level": "token", "top_entropy_quantile": 1.0, "beta": 0.0}
    stub = Stub(
        trainer or trl.GRPOTrainer,
        args=SimpleNamespace(delta=delta, use_bias_correction_kl=corrected),
        _get_per_token_logps_and_entropies=lambda *_, **__: (logp, -logp if entropy is None else entropy, None),
        **defaults | {"epsilon_low": 0.1, "epsilon_high": 0.3, "max_completion_length": 9} | settings,
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], MASK.astype(int))
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": REF, "sampling_per_token_logps": SAMPLER}
    inputs |= {"old_logps": old.sum(1), "advantages": ADVANTAGE[:, 0], "num_items_in_batch": np.float32(MASK.sum())}
    return stub._compute_loss(None, {name: torch.tensor(values) for name, values in inputs.items()})


def clipped(logp):
    return losses.grpo(logp, OLD, ADVANTAGE, clip_low=0.1, clip_high=0.3)


def gspo(logp):
    return losses.gspo(logp, OLD, ADVANTAGE, MASK, clip_low=0.1, clip_high=0.3)


TRUNCATE = {
    "use_vllm": True,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_max": 1.5,
}
POLICY_LOSSES = {
    "grpo": (clipped, reductions.sequence_mean, {"loss_type": "grpo"}),
    "dapo": (clipped, reductions.token_mean, {"loss_type": "dapo"}),
    "bnpo": (clipped, reductions.token_mean, {"loss_type": "bnpo"}),
    "dr_grpo": (clipped, lambda mask: reductions.constant(mask, 9), {"loss_type": "dr_grpo"}),
    "gspo": (gspo, reductions.sequence_mean, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "cispo": (
        lambda logp: losses.cispo(logp, OLD, ADVANTAGE, max_ratio=1.5),
        reductions.token_mean,
        {"loss_type": "cispo", "epsilon_high": 1.5},
    ),
    "delta": (
        lambda logp: losses.dual_clip(logp, OLD, ADVANTAGE, clip_low=0.1, clip_high=0.3, clip_negative=1.5),
        reductions.token_mean,
        {"delta": 1.5},
    ),
    "kl": (lambda logp: clipped(logp) + 0.5 * losses.kl_k3(logp, REF), reductions.token_mean, {"beta": 0.5}),
    "corrected kl": (
        lambda logp: clipped(logp) + 0.5 * losses.kl_unbiased(logp, OLD, REF),
        reductions.token_mean,
        {"beta": 0.5, "corrected": True},
    ),
    "entropy": (
        lambda logp: clipped(logp) + 0.5 * losses.entropy_bonus(-logp),
        reductions.token_mean,
        {"_entropy_bonus_enabled": True, "entropy_coef": 0.5},
    ),
    "importance weights": (
        lambda logp: clipped(logp) * advantages.truncated_importance(OLD, SAMPLER, cap=1.5),
        reductions.token_mean,
        TRUNCATE,
    ),
}


@pytest.mark.parametrize("case", POLICY_LOSSES)
def test_policy_losses(case):
    loss, reduction, settings = POLICY_LOSSES[case]
    assert_agree(lambda logp: (loss(logp) * reduction(MASK)).sum(), functools.partial(trl_policy, **settings), LOGP)


def test_reinforce_summed_over_tokens_has_the_gradient_of_trls_rloo_on_a_fresh_batch():
    def ours(logp):
        return (losses.reinforce(logp, ADVANTAGE) * reductions.sequence_sum(MASK)).sum()

    assert_agree(ours, functools.partial(trl_policy, trainer=trl.RLOOTrainer, old=LOGP), LOGP, value=False)


def test_distill_has_the_gradient_of_trls_sampled_token_distillation():
    def ours(logits):
        logp = first_id_logp(logits)
        return (losses.distill(logp, jax.lax.stop_gradient(logp), REF) * reductions.token_mean(MASK)).sum()

    trainer = Stub(experimental("iw_opd", "IWOPDTrainer"), temperature=1.0, iw_opd_gamma=0.0, iw_opd_epsilon=1e-8)
    ids, labels = torch.zeros(MASK.shape, dtype=torch.long), torch.tensor(np.where(MASK, 0, -100))
    assert_agree(
        ours, lambda x: trainer._compute_iw_opd_loss(x[:, :-1], ids, labels, torch.tensor(REF)), LOGITS, value=False
    )


def trl_advantages(trainer, reward, group_size, **settings):
    from accelerate import PartialState

    PartialState(cpu=True)
    ids, text = [[1]] * len(reward), ["text"] * len(reward)
    generated = (ids, ids, text) if trainer is trl.RLOOTrainer else (ids, ids, None, text, *[None] * 5)
    args = {"steps_per_generation": 1, "gradient_accumulation_steps": 1, "per_device_eval_batch_size": 1}
    stub = Stub(
        trainer,
        args=SimpleNamespace(gradient_checkpointing_kwargs=None, **args),
        model=mock.Mock(training=False),
        _generate=lambda prompts: generated,
        _calculate_rewards=lambda *_: torch.tensor(reward, dtype=torch.float32)[:, None],
        _get_per_token_logps_and_entropies=lambda *_, **__: (torch.zeros(len(reward), 1), None, None),
        _tokenizer=SimpleNamespace(pad_token_id=0),
        _logs=collections.defaultdict(list),
        _pending_extra_logs={},
        _pending_metrics={},
        reward_func_names=[],
        reward_weights=torch.ones(1),
        multi_objective_aggregation="sum_then_normalize",
        num_generations_eval=group_size,
        num_iterations=1,
        beta=0.0,
        **settings,
    )
    return stub._generate_and_score_completions([{"prompt": "text"}] * len(reward))["advantages"].numpy()


REWARD = np.array([1, 0, 0.3, 2, 0.5, np.nan, 1.5, -1, np.nan, np.nan, 3, np.nan, 1, 1, 1, 1])
GROUP = np.arange(16) // 4
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("scale", ["group", "none"])
def test_group_relative(scale):
    ours = advantages.group_relative(REWARD, GROUP, scale=scale == "group")
    assert_close(ours, trl_advantages(trl.GRPOTrainer, REWARD, 4, scale_rewards=scale))


def test_leave_one_out():
    assert_close(advantages.leave_one_out(REWARD, GROUP), trl_advantages(trl.RLOOTrainer, REWARD, 4))


def test_trls_batch_scaling_is_batch_normalized_only_for_one_group_since_it_centres_by_group():
    theirs = functools.partial(trl_advantages, trl.GRPOTrainer, REWARD, scale_rewards="batch")
    assert_close(advantages.batch_normalized(REWARD), theirs(16))
    centred = advantages.group_relative(REWARD, GROUP, scale=False)
    assert_close(centred / (np.nanstd(REWARD, ddof=1) + 1e-4), theirs(4))


@pytest.mark.parametrize("buffer", [0, 4])
def test_overlong_penalty(buffer):
    theirs = importlib.import_module("trl.rewards").get_soft_overlong_punishment(10, buffer)
    ours = advantages.overlong_penalty(jnp.arange(13), limit=10, buffer=buffer)
    assert_close(ours, theirs([[1] * length for length in range(13)]))


def test_tied_rewards_leave_trl_an_advantage_from_rounding():
    tied = np.full(3, 0.9)
    assert trl_advantages(trl.GRPOTrainer, tied, 3, scale_rewards="group").any()
    assert not advantages.group_relative(tied, [0, 0, 0]).any()
