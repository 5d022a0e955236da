"""The sampler and the train step for sequences of the greatest length, and the memory that they take on a device."""

import dataclasses
import functools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import losses
from jaxpo.data.sources import Task
from jaxpo.devices.mesh import batch_shards, sharding_for
from jaxpo.models import attention, cost
from jaxpo.models.architecture import Architecture, Params, join_params, split_params
from jaxpo.planning import gpu_memory
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.rollout.generate import Sampling, sampler_inputs, waves
from jaxpo.rollout.layout import Layout
from jaxpo.rollout.sampler import sample_blocks
from jaxpo.training import forward
from jaxpo.training.batch import to_batch
from jaxpo.training.memory import is_out_of_memory
from jaxpo.training.objective import Term
from jaxpo.training.optimizer import Optimizer
from jaxpo.training.step import abstract_state, compiled_step


class Workload(NamedTuple):
    batch_size: int
    group_size: int
    prompt_tokens: int
    max_new_tokens: int
    optimizer: str
    has_reference: bool


class Memory(NamedTuple):
    """Bytes on each device. The last two are peaks, which include the first."""

    held: int
    sampling: float
    update: float

    @property
    def peak(self) -> float:
        return max(self.sampling, self.update)


@dataclasses.dataclass(frozen=True)
class Programs:
    architecture: Architecture
    workload: Workload
    micro_batch_size: int | None = None
    decode_slots: int | None = None

    @functools.cached_property
    def layout(self) -> Layout:
        """Of the sampler's first call, which is its largest."""
        contexts, groups = [(0,) * self.workload.prompt_tokens] * len(self._groups), self._groups
        return waves(self.architecture, contexts, groups, self.workload.max_new_tokens, self.decode_slots)[0][1]

    @property
    def slots(self) -> int:
        return self.layout.at_once * self.layout.rows.shape[2]

    @property
    def micro_batches(self) -> tuple[int, int]:
        """How many there are, and the tokens of one on a device."""
        stack = self._packed[1]
        return int(stack.used), stack.micro_batches.line.shape[-1]

    def lowered_sampler(self, platform: str) -> Any:
        cache_length, layout = self.workload.max_new_tokens, self.layout
        ids = [(0, 0)] * int((layout.rows >= 0).sum())
        arrays = self._abstract(sampler_inputs(layout, ids, [Sampling(cache_length)] * len(ids)), "batch")
        key = jax.eval_shape(jax.random.key, 0)
        traced = sample_blocks.jitted.trace(self.architecture, self._policy, *arrays, key, cache_length, layout.at_once)
        return traced.lower(lowering_platforms=(platform,))

    def lowered_step(self, platform: str) -> Any:
        function, stack, hyperparameters = self._packed
        stack = stack._replace(micro_batches=self._abstract(stack.micro_batches, None, "batch"))
        step, frozen = compiled_step(function, self.workload.optimizer, self._state), self._frozen
        traced = step.trace(
            self._state, stack, forward.Given(hyperparameters, frozen), Optimizer().hyperparameters(1, 1), True
        )
        return traced.lower(lowering_platforms=(platform,))

    def compiled_memory(self) -> Memory:
        """As the TPU compiler lays the programs out."""

        def peak(lowered: Any, arguments: Any) -> float:
            try:
                compiled = lowered.compile()
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                used = re.search(r"(?:Used|temporaries \() ?([\d.]+)G", str(error))
                total = float(used[1]) * 2**30 if used else math.inf
                return max(total + self._held - _bytes(arguments), self.architecture.memory + 1)
            return self.peak_of(compiled)

        sampling = peak(self.lowered_sampler("tpu"), self._policy)
        return Memory(self._held, sampling, peak(self.lowered_step("tpu"), (self._state, self._frozen)))

    def peak_of(self, compiled: Any) -> int:
        found = compiled.memory_analysis()
        results = found.output_size_in_bytes - found.alias_size_in_bytes
        return self._held + results + found.temp_size_in_bytes + found.generated_code_size_in_bytes

    def estimated_memory(self) -> Memory:
        """The sum of the large arrays that are alive together."""
        if self.architecture.kernel not in attention.GPU_KERNELS:
            return self._estimate_for_tpu()
        function, gradients, tokens = self._packed[0], _bytes(self._state[0]), self.micro_batches[1]
        sampling = gpu_memory.sampling_bytes(self.architecture, self.layout, self.workload.max_new_tokens)
        update = gpu_memory.update_bytes(self.architecture, gradients, tokens, function.longest)
        return Memory(self._held, self._held + sampling, self._held + update)

    def _estimate_for_tpu(self) -> Memory:
        architecture, config = self.architecture, self.architecture.config
        parts, itemsize = architecture.mesh.shape["tensor"], jnp.dtype(architecture.dtype).itemsize
        gathered = (
            sum(leaf.size * min(leaf.dtype.itemsize, itemsize) for leaf in jax.tree.leaves(self._policy)) // parts
        )
        vocabulary = cost.vocabulary_part(architecture)
        head = vocabulary * config.hidden_size
        gathered += (
            (head - config.vocab_size * config.hidden_size // parts) * itemsize * (2 - config.tie_word_embeddings)
        )

        (prompts, prompt), cache_length = self.layout.prompts.tokens.shape[1:], self.workload.max_new_tokens
        copies = self.layout.at_once if self.layout.at_once < self.layout.rows.shape[1] else 0
        cache = cost.decoding_bytes(
            architecture, (2 * prompts + copies) * prompt + self.slots * cache_length, self.slots
        )

        count, tokens = self.micro_batches
        gradients = _bytes(self._state[0]) * (1 if count <= 1 else 2)
        rounded = 0 if architecture.lora else _bytes(self._state[0]) * itemsize // 4
        in_head = head * (itemsize if architecture.lora else itemsize + 8)
        in_head += 4 * 4 * vocabulary * min(cost.head_chunk(architecture, vocabulary), tokens)
        layers = sum(leaf.size for leaf in jax.tree.leaves(self._policy["layers"]))
        in_layer = layers // config.num_hidden_layers // parts * (itemsize + 8)  # gathered, rounded, and its gradient
        update = gradients + rounded + cost.activation_bytes(architecture, tokens) + in_head + in_layer
        return Memory(self._held, self._held + gathered + rounded + cache, self._held + update)

    @functools.cached_property
    def _groups(self) -> list[int]:
        return np.repeat(np.arange(self.workload.batch_size), self.workload.group_size).tolist()

    @functools.cached_property
    def _packed(self) -> Any:
        length = self.workload.max_new_tokens
        turn = Turn((0,) * self.workload.prompt_tokens, (0,) * length, logp=(0.0,) * length)
        batch = to_batch([Episode((0, 0), Task({}, "", group), (turn,)) for group in self._groups], length)
        batch = batch.with_columns(advantage=np.ones(len(self._groups)), ref_logp=np.zeros(batch.mask.shape))
        terms = [Term("policy", losses.grpo)]
        if self.workload.has_reference:
            terms.append(Term("kl", losses.kl_k3))
        shards = batch_shards(self.architecture.mesh)
        return forward.pack_loss(self.architecture, batch, terms, 1, self.micro_batch_size, shards)

    @functools.cached_property
    def _reference(self) -> Params:
        return self.architecture.base.abstract_for_inference()

    @property
    def _frozen(self) -> Params:
        return self._reference if self.architecture.lora else {}

    @functools.cached_property
    def _state(self) -> tuple[Params, Any]:
        params = self.architecture.abstract_params()
        trained = split_params(params)[0] if self.architecture.lora else params
        return trained, abstract_state(trained, self.workload.optimizer)

    @property
    def _policy(self) -> Params:
        return join_params(self._frozen, self._state[0])

    @property
    def _held(self) -> int:
        return _bytes((self._state, self._reference if self.workload.has_reference else self._frozen))

    def _abstract(self, arrays: Any, *logical: str | None) -> Any:
        def like(array: np.ndarray) -> jax.ShapeDtypeStruct:
            sharding = sharding_for(self.architecture.mesh, array.shape, logical)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(like, arrays)


def _bytes(arrays: Any) -> int:
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(arrays))
