"""transformers as the reference for log-probabilities and gradients, and a plain GRPO step in PyTorch to time."""

import collections
import copy
import re
import time

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.accelerator import workload
from benchmarks.accelerator.job import Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SEQUENCES_AT_ONCE = 4  # in the update; twice as many do not fit 80 GB beside a static cache


def _load(job: Job, name: str) -> transformers.PreTrainedModel:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(job.scratch / name, dtype=torch.float32).to(DEVICE)


def _logp(model: transformers.PreTrainedModel, tokens: torch.Tensor, count: int, mixed: bool) -> torch.Tensor:
    """Of the last `count` tokens of each row."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
        logits = model(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), tokens[:, -count:].flatten(), reduction="none"
    )
    return -losses.view(len(tokens), count)


def reference(job: Job) -> None:
    """Write what float32 gives, and record how far mixed precision is from that."""
    model, answers = _load(job, job.sizes.small), workload.uneven_answers(job.sizes)
    total = sum(len(one.completion) for one in answers)

    def results(mixed: bool) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
        model.zero_grad()
        parts = []
        for one in answers:
            logp = _logp(model, torch.tensor([one.prompt + one.completion], device=DEVICE), len(one.completion), mixed)
            (-one.advantage * logp.sum() / total).backward()
            parts.append(logp[0].detach().cpu().numpy())
        return np.concatenate(parts), {name: weight.grad.cpu() for name, weight in model.named_parameters()}

    (logp, gradients), (mixed_logp, mixed_gradients) = results(False), results(True)
    (folder := job.scratch / "reference").mkdir(exist_ok=True)
    np.save(folder / "logp.npy", logp)
    save_file(gradients, folder / "model.safetensors")
    squares = collections.defaultdict(lambda: np.zeros(2))  # of each weight's error and size, over all the layers
    for name, exact in gradients.items():
        squares[re.sub(r"\d+", "", name)] += [float(a.square().sum()) for a in (mixed_gradients[name] - exact, exact)]
    job.record("mean log-prob error in mixed precision", float(np.abs(mixed_logp - logp).mean()))
    job.record("worst gradient's error in mixed precision", max(float(a / b) ** 0.5 for a, b in squares.values()))


def step(job: Job, compiled: bool) -> None:
    """Float32 masters, bfloat16 products, fused attention and AdamW, and all the sequences sampled together.

    With `compiled`, each layer of the update is compiled, and decoding has a static cache and CUDA graphs.
    """
    sizes, policy = job.sizes, _load(job, job.sizes.main)
    sampler = copy.deepcopy(policy).to(torch.bfloat16).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=workload.LEARNING_RATE, weight_decay=0, fused=True)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": sizes.new_tokens, "min_new_tokens": sizes.new_tokens}
    if compiled:
        settings["cache_implementation"] = "static"
        for layer in policy.model.layers:
            layer.compile(backend="eager" if job.is_toy else "inductor")
    prompts = torch.tensor([list(prompt.encode()) for prompt in workload.prompts(sizes)], device=DEVICE)
    prompts = prompts.repeat_interleave(sizes.group_size, dim=0)

    def sample() -> torch.Tensor:
        sampler.load_state_dict(policy.state_dict())
        return sampler.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **settings)

    def update(sequences: torch.Tensor) -> None:
        rewards = list(map(workload.odd_share, sequences[:, sizes.prompt_tokens :].tolist()))
        groups = torch.tensor(rewards, device=DEVICE).view(-1, sizes.group_size)
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        for tokens, advantage in zip(*(a.split(_SEQUENCES_AT_ONCE) for a in (sequences, advantages)), strict=True):
            logp = _logp(policy, tokens, sizes.new_tokens, mixed=True)
            ratio = torch.exp(logp - logp.detach())
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            (loss.sum() / (len(sequences) * sizes.new_tokens)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    job.record("device", f"{DEVICE}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    # One step warms up. Each later one is recorded at once, in case the next is cut off, and the last one counts.
    for number in range(1 + min(sizes.timed_steps, 2)):
        started, sequences, sampled = _now(), sample(), _now()
        assert sequences.shape == (len(prompts), sizes.prompt_tokens + sizes.new_tokens)
        update(sequences)
        updated = _now()
        if number:
            job.record("sample, s", sampled - started)
            job.record("update, s", updated - sampled)


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
