"""The host's side of sampling: from prompts to turns."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpo.codec import stored_by_name
from jaxpo.data.tokenizers import Ids, Tokenizer
from jaxpo.devices import hosts, meter
from jaxpo.devices.mesh import batch_shards, put_on_mesh
from jaxpo.errors import require, require_at_least
from jaxpo.models import cost
from jaxpo.models.architecture import Architecture, Model
from jaxpo.models.truncation import Truncation
from jaxpo.rollout import stops
from jaxpo.rollout.episodes import Turn
from jaxpo.rollout.history import History
from jaxpo.rollout.layout import Layout, divide_up, plan_layout, prompt_room
from jaxpo.rollout.sampler import Requests, Samples, sample_blocks

# A call's queue is at most this many times its slots. It also has at most two prompts a slot, as it holds them all.
_LONGEST_QUEUE = 8


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How completions are drawn.

    Attributes:
        max_new_tokens: The most tokens in a completion, its stop token included.
        min_new_tokens: Stop tokens are banned until a completion has this many.
        temperature: The sampling temperature; 0 is greedy.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from the fewest of the likeliest tokens whose probabilities add up to this.
        min_p: Draw from only the tokens whose probability is at least this share of the likeliest one's.
        stop: Texts that end a completion, as in </answer>,</code>. It keeps the token that completes the text.
    """

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        require_at_least(1, max_new_tokens=self.max_new_tokens, top_k=self.top_k)
        require(self.top_p is None or 0 < self.top_p <= 1, f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        require(self.min_p is None or 0 <= self.min_p <= 1, f"--min-p must be from 0 to 1, not {self.min_p}.")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()) or None)
        require(
            all(self.stop or ()),
            "--stop holds an empty text. Commas part the texts, so give one with a comma from Python.",
        )
        require(
            not (self.stop and self.min_new_tokens), "--min-new-tokens bans stop tokens, but cannot ban a --stop text."
        )
        require_at_least(0, min_new_tokens=self.min_new_tokens, temperature=self.temperature)
        require(
            self.min_new_tokens <= self.max_new_tokens,
            f"--min-new-tokens {self.min_new_tokens} is above --max-new-tokens {self.max_new_tokens}.",
        )

    def after(self, written: int) -> "Sampling":
        """For the rest of a completion that has this many tokens already."""
        most, least = max(self.max_new_tokens - written, 1), max(self.min_new_tokens - written, 0)
        return dataclasses.replace(self, max_new_tokens=most, min_new_tokens=least) if written else self

    @property
    def truncation(self) -> Truncation | None:
        """None if every token is kept."""
        truncation = Truncation(self.top_k, None if self.top_p == 1 else self.top_p, self.min_p or None)
        return truncation if any(truncation) else None


class Recording(NamedTuple):
    """The products that a model computed for these turns.

    Attributes:
        prompt_start: For each turn, the place of its context's first token.
        answer_start: That of the token which predicts its first id. The next ones follow, `stride` places apart.
    """

    model: Model
    products: jax.Array
    turns: Sequence[Turn]
    prompt_start: np.ndarray
    answer_start: np.ndarray
    stride: int

    def is_of(self, model: Model) -> bool:
        """Whether those were the very same weights."""
        ours, theirs = (jax.tree.leaves(own.params) for own in (self.model, model))
        return self.model.architecture == model.architecture and all(map(operator.is_, ours, theirs))


def generate(
    model: Model,
    tokenizer: Tokenizer,
    contexts: Sequence[Ids],
    groups: Sequence[int],
    episode_ids: Sequence[tuple[int, int]],
    sampling: Sampling | Sequence[Sampling],
    key: jax.Array,
    cache_length: int,
    slots: int | None = None,
    usual_prompt: int = 0,
    ragged: bool = False,
    keep: Callable[[Recording], None] | None = None,
    written: Sequence[int] | None = None,
) -> list[Turn]:
    """One turn for each context. Equal contexts within a group are computed once.

    The cache holds `cache_length` tokens a sequence, so any smaller `max_new_tokens` shares its compilation.
    A device decodes `slots` sequences at a time; by default all that fit, because reading the weights takes the time.
    `keep` is given a recording, where one is worth making. `written` tokens of each completion end its context already.
    The samplings may differ only in their lengths and temperatures.
    """
    architecture, turns = model.architecture, list[Turn]()
    samplings = [sampling] * len(contexts) if isinstance(sampling, Sampling) else sampling

    earlier = [own[len(own) - count :] for own, count in zip(contexts, written or [0] * len(contexts), strict=True)]
    calls = waves(architecture, contexts, groups, cache_length, slots, usual_prompt, ragged)
    records = keep is not None and len(calls) == 1 and _may_record(architecture, calls[0][1], cache_length)

    def start(part: slice, layout: Layout) -> Any:
        table = _stops_of(samplings[0], tokenizer, architecture)
        states = None if table is None else [stops.state_after(table, ids) for ids in earlier[part]]
        inputs = sampler_inputs(layout, episode_ids[part], samplings[part], states)
        settings = key, cache_length, layout.at_once, None, records, samplings[0].truncation, table
        return sample_blocks(*model, *put_on_mesh(inputs, architecture.mesh, "batch"), *settings)

    # All are started before any is read, so the host turns one's tokens into text while the device samples the next.
    started = [start(*call) for call in calls]
    for (part, layout), (samples, _, products) in zip(calls, started, strict=True):
        turns += _turns(architecture, tokenizer, contexts[part], layout, samples, samplings[part], earlier[part])
        if keep is not None and records:
            keep(_recording(model, products, turns, layout))
    lengths = collections.defaultdict(list)
    for group, turn in zip(groups, turns, strict=True):
        lengths[group, turn.context].append(len(turn.ids))
    meter.add_flops(cost.forward_flops(architecture.config, ((len(key[1]) - 1, own) for key, own in lengths.items())))
    return turns


def _stops_of(sampling: Sampling, tokenizer: Tokenizer, architecture: Architecture) -> np.ndarray | None:
    return stops.stop_table(sampling.stop, tokenizer, architecture.config.vocab_size) if sampling.stop else None


def _may_record(architecture: Architecture, layout: Layout, cache_length: int) -> bool:
    places = layout.prompts.tokens.size + layout.rows.size * cache_length
    return layout.at_once == layout.rows.shape[1] and cost.is_worth_recording(architecture, places)


def _recording(model: Model, products: jax.Array, turns: Sequence[Turn], layout: Layout) -> Recording:
    slot = layout.unpack(np.arange(layout.rows.size).reshape(layout.rows.shape))
    prompt, tokens = layout.prompt.ravel()[slot // layout.rows.shape[2]], layout.prompts.tokens
    return Recording(model, products, turns, prompt * tokens.shape[-1], tokens.size + slot, layout.rows.size)


def generate_from(
    history: History,
    tokenizer: Tokenizer,
    contexts: Mapping[int, Ids],
    episode_ids: Sequence[tuple[int, int]],
    samplings: Sequence[Sampling],
    key: jax.Array,
    cache_length: int,
) -> list[Turn]:
    """One turn for each of the history's conversations that has a context here. Only its new tokens are read."""
    architecture, config = history.model.architecture, history.model.architecture.config
    known = cost.forward_flops(config, ((history.length(row), []) for row in contexts))
    layout = history.advance(contexts)
    arrays = put_on_mesh(sampler_inputs(layout, episode_ids, samplings), architecture.mesh, "batch")
    rules = samplings[0].truncation, _stops_of(samplings[0], tokenizer, architecture)
    samples, _, _ = sample_blocks(
        *history.model, *arrays, key, cache_length, layout.at_once, history.held, False, *rules
    )
    turns = list(
        _turns(architecture, tokenizer, [*contexts.values()], layout, samples, samplings, [()] * len(contexts))
    )
    meter.add_flops(cost.forward_flops(config, ((len(turn.context) - 1, [len(turn.ids)]) for turn in turns)) - known)
    return turns


def _turns(
    architecture: Architecture,
    tokenizer: Tokenizer,
    contexts: Sequence[Ids],
    layout: Layout,
    samples: Samples,
    samplings: Sequence[Sampling],
    earlier: Sequence[Ids],
) -> Iterator[Turn]:
    drawn = jax.tree.map(layout.unpack, hosts.fetch(samples))
    is_drawn = drawn.tokens >= 0
    require(
        np.isfinite(drawn.logp[is_drawn]).all(), "The model's logits are not finite. If it is training, lower --lr."
    )
    for row, (context, sampling, count) in enumerate(
        zip(contexts, samplings, is_drawn.sum(axis=1).tolist(), strict=True)
    ):
        ids = tuple(drawn.tokens[row, :count].tolist())
        is_cut_off = ids[-1] not in architecture.stop_ids and len(ids) == sampling.max_new_tokens
        if sampling.stop and (length := stops.length_until_stop(sampling.stop, tokenizer, earlier[row], ids)):
            ids, is_cut_off = ids[:length], False
        own = row, slice(len(ids))
        yield Turn(
            context,
            ids,
            text=tokenizer.decode(ids[:-1] if ids[-1] in architecture.stop_ids else ids),
            finish="length" if is_cut_off else "stop",
            logp=tuple(drawn.logp[own].tolist()),
            temperature=sampling.temperature or 1.0,
            min_tokens=sampling.min_new_tokens,
            entropy=tuple(drawn.entropy[own].tolist()),
            support=None if drawn.support is None else tuple(drawn.support[own].tolist()),
        )


def waves(
    architecture: Architecture,
    contexts: Sequence[Ids],
    groups: Sequence[int],
    cache_length: int,
    slots: int | None,
    usual: int = 0,
    ragged: bool = False,
) -> list[tuple[slice, Layout]]:
    """The calls of the sampler that cover these contexts."""
    if not contexts:
        return []
    shards, prompt = batch_shards(architecture.mesh), prompt_room(contexts, usual)
    sharing = min(max(collections.Counter(zip(groups, contexts, strict=True)).values()), _LONGEST_QUEUE)
    if slots is None:
        whole = plan_layout(contexts, groups, cache_length, shards, None, usual, ragged)
        spare = cost.working_bytes(architecture)
        _, blocks, width = whole.rows.shape
        if cost.decoding_bytes(architecture, blocks * (prompt + width * cache_length), blocks * width) <= spare:
            return [(slice(None), whole)]
        fitting = max(spare // cost.decoding_bytes(architecture, 2 * prompt + cache_length, 1), 1)
        slots = fitting // 8 * 8 or fitting
    count = divide_up(len(contexts), shards * slots * max(sharing, 2))
    size = divide_up(divide_up(len(contexts), count), sharing) * sharing
    parts = [slice(start, start + size) for start in range(0, len(contexts), size)]
    return [
        (part, plan_layout(contexts[part], groups[part], cache_length, shards, slots, usual, ragged)) for part in parts
    ]


def sampler_inputs(
    layout: Layout,
    episode_ids: Sequence[tuple[int, int]],
    samplings: Sequence[Sampling],
    stop_states: Sequence[int] | None = None,
) -> tuple[Any, ...]:
    columns = (
        np.array(episode_ids, np.int32),
        np.array([sampling.temperature for sampling in samplings], np.float32),
        np.array([sampling.min_new_tokens for sampling in samplings], np.int32),
        np.array([sampling.max_new_tokens for sampling in samplings], np.int32),
        np.array(stop_states or [0] * len(samplings), np.int32),
    )
    return layout.prompts, layout.prompt, Requests._make(map(layout.pack, columns))
