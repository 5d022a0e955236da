"""`jaxpo plan FILE.toml`: the fewest chips on which each arm of a sweep fits, by the estimate."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxpo.commands import options, train
from jaxpo.context.method import Method
from jaxpo.devices.mesh import AXES, read_sizes
from jaxpo.devices.platform import CHIPS
from jaxpo.errors import InputError, did_you_mean, require, require_at_least
from jaxpo.methods.recipes import method_type
from jaxpo.models.config import DecoderConfig
from jaxpo.planning.plan import ESTIMATE_MARGIN, Answer, Question, candidates, config_of, flags_of, programs_for
from jaxpo.planning.topology import Topology
from jaxpo.rewards.scoring import split_prefix
from jaxpo.sweeps.arms import Arm, Settings, split_warm_start
from jaxpo.sweeps.contents import is_model
from jaxpo.sweeps.jobs import in_sweep_terms
from jaxpo.sweeps.spec import read_spec
from jaxpo.usercode import inputs_of

_COUNTS = (1, 2, 4, 8)  # a sweep's run has one host
_NOT_FROZEN = ("model", "tokenizer", "agent", *options.DATA_OPTIONS)
_MOST_TOKENS = 2**21  # of a step's, that are laid out. More only add micro-batches, and waves of sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """Say how many chips each arm of a sweep file needs. Only the models' configs are read, and no data.

    Attributes:
        chip: The kind of GPU or TPU, such as a100, h100, h200 or v5p.
        prompt_tokens: The length of the longest prompt, and of a stored response, in arms with no max_length or env.
    """

    chip: str = "h100"
    prompt_tokens: int = 1024

    def __post_init__(self) -> None:
        known = f"The chips are {', '.join(CHIPS)}.{did_you_mean(self.chip, CHIPS)}"
        require(self.chip in CHIPS, f"There is no chip {self.chip!r}. {known}")
        require_at_least(1, prompt_tokens=self.prompt_tokens)


class _Load(NamedTuple):
    """What a run asks of its devices.

    Attributes:
        frozen: The other models that it holds.
        player: A second model that it trains.
    """

    question: Question
    samples: bool
    frozen: tuple[str, ...]
    player: str | None


class _Need(NamedTuple):
    """The greater of two is the harder to meet. If nothing fits, it has the most chips and the least peak on them."""

    is_too_much: bool
    chips: int
    samples: bool
    peak: float
    settings: str


def answer(file: str, study: Study) -> Answer:
    spec, read = read_spec(file), functools.cache(config_of)
    fewest = functools.cache(lambda load: _fewest(load, study.chip, read))
    rows, fits = [("Arm", f"Chips ({study.chip})", "GiB on each", "Settings")], True
    for arm in spec.arms:
        try:
            with contextlib.chdir(spec.directory):
                loads = [_load_of(settings, study, read) for settings in _runs_of(arm)]
                need = max((fewest(load) for load in loads if load is not None), default=None)
        except InputError as error:
            raise InputError(f"The arm {arm.name}: {in_sweep_terms(str(error))}") from None
        if need is None:
            rows.append((arm.name, "1", "", "not estimated, since it trains no language model"))
        elif need.is_too_much:
            rows.append((arm.name, f"over {need.chips}", f"{need.peak / 2**30:.0f}", "it does not fit"))
            fits = False
        else:
            rows.append((arm.name, str(need.chips), f"{need.peak / 2**30:.0f}", need.settings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    memory = Topology(study.chip, (1,)).memory / 2**30
    lines += ["", f"These are estimates for one run, with {memory:.0f} GiB to use on each chip."]
    lines.append("An arm's settings are for that many chips. Adding them to the file renames no run.")
    if not fits:
        lines.append("A sweep's run has one host. Try a larger --chip, a lora_rank, or shorter sequences.")
    return Answer("\n".join(lines), fits)


def _runs_of(arm: Arm) -> Iterator[Settings]:
    """The settings of each point, and of its warm start."""
    for point in arm.points:
        own, warm = split_warm_start(arm.fixed | arm.compared | point)
        if warm:
            warm = {"method": "sft"} | {key: value for key, value in warm.items() if key != "seed"}
            inherited = method_type(train.as_recipe(warm["method"])).inputs_type.inherited
            warm = {key: value for key, value in own.items() if key in (*inherited, "env")} | warm
            own |= {"model": warm["model"]} if "model" in warm else {}
            yield warm
        yield own


def _load_of(settings: Settings, study: Study, read: Callable[[str], DecoderConfig]) -> _Load | None:
    settings = dict(settings)
    recipe = train.as_recipe(settings.pop("method"))
    if not issubclass(method_type(recipe), Method):
        return None
    resolved = options.resolve(train.train_options(recipe, settings), settings | {"out": ""}, "sweep")
    given, config = resolved.arguments, read(resolved.arguments["model"])
    samples = "group_size" in given or bool(given["env"] and "max_new_tokens" in given)
    limit = min(given["max_length"] or config.max_position_embeddings, config.max_position_embeddings)
    new, group = given.get("max_new_tokens", 1), given.get("group_size", 1)
    is_open = not (given["env"] or given["max_length"])
    if not samples:  # at most a prompt with a pair of responses
        new, group = min(limit // 2, study.prompt_tokens if is_open else limit), 2
    prompt = min(limit - new, study.prompt_tokens if is_open else limit)
    require(prompt > 0, f"max_new_tokens leaves no room for a prompt within {limit} tokens.")
    batch = given["batch_size"]
    if given["env"]:  # after the first turn, a group's episodes share nothing
        batch, group = batch * group, 1
    shared = {name: given[name] for name in ("lora_rank", "lora_base_bits", "mesh", "micro_batch_size", "decode_slots")}
    question = Question(
        model=given["model"],
        topology="",
        batch_size=min(batch, max(_MOST_TOKENS // (prompt + group * new), max(_COUNTS))),
        group_size=group,
        prompt_tokens=prompt,
        max_new_tokens=new,
        reference=_keeps_reference(resolved.values),
        dtype=given["dtype"] or "bfloat16",
        **shared,
    )
    texts = [value for name, value in given.items() if isinstance(value, str) and name not in _NOT_FROZEN]
    names = [split_prefix(part)[2] for text in texts for part in text.split(",")]
    player = (given["agent"] or given["model"]) if "agent" in given else None
    return _Load(question, samples, tuple(name for name in names if is_model(name, Path())), player)


def _keeps_reference(values: dict[str, Any]) -> bool:
    """For a KL penalty, for a loss that asks for it, or for a method that has DPO as one of its stages."""
    is_asked = callable(values.get("loss")) and any("ref_" in name for name in inputs_of(values["loss"]))
    has_dpo = any(isinstance(value, str) and value == "dpo" for value in values.values())
    return bool(is_asked or has_dpo or values.get("kl") or values.get("kl_reward"))


def _fewest(load: _Load, chip: str, read: Callable[[str], DecoderConfig]) -> _Need:
    question, config = load.question, read(load.question.model)
    counts = _COUNTS if question.mesh is None else (math.prod(read_sizes(question.mesh).values()),)
    others = sum(2 * _parameters(read(name), chip) for name in load.frozen)
    if load.player is not None:  # in float32, with Adam's two moments
        others += 12 * _parameters(read(load.player), chip)
    for count in counts:
        topology, least = Topology(chip, (count,)), math.inf
        for programs in candidates(question, topology, config, others // count):
            memory = programs.estimated_memory()
            peak = (memory.peak if load.samples else memory.update) + others // count
            if peak <= ESTIMATE_MARGIN * topology.memory:
                return _Need(False, count, load.samples, peak, _as_settings(flags_of(programs), load.samples))
            least = min(least, peak)
    return _Need(True, counts[-1], load.samples, least, "")


def _parameters(config: DecoderConfig, chip: str) -> int:
    one = programs_for(Question(model="", topology=""), Topology(chip, (1,)), config, dict.fromkeys(AXES, 1))
    return sum(leaf.size for leaf in jax.tree.leaves(one.architecture.abstract_params()))


def _as_settings(flags: str, samples: bool) -> str:
    mesh, size, slots = flags.split()[1::2]
    settings = f'mesh = "{mesh}", micro_batch_size = {size}'
    return f"{settings}, decode_slots = {slots}" if samples else settings
