"""A sweep's plots: the comparison, learning curves, and sensitivity to each setting."""

import collections
import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxpo.runs import page
from jaxpo.sweeps import notes
from jaxpo.sweeps.analysis import Analysis, ArmResult
from jaxpo.sweeps.arms import describe, show
from jaxpo.sweeps.curves import Band, band
from jaxpo.sweeps.outcomes import read_curves
from jaxpo.sweeps.summaries import logged_name

_BASELINE = "#30363d"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fa3")  # told apart by most eyes
_VERDICTS = {"better": "#009e73", "worse": "#d55e00"}
_LONGEST_LABEL = 60
_OF_TRAINING = ("train/completion_length", "train/policy/clip_fraction", "train/entropy")


class _Panel(NamedTuple):
    """One metric against one cost, with a band for each arm that has it."""

    name: str
    cost: str
    bands: list[Band | None]


class _Series(NamedTuple):
    """Validation results at each value of one setting. They are joined by a line if nothing else varies."""

    values: list[tuple[Any, list[float]]]
    is_slice: bool


def draw_all(analysis: Analysis) -> dict[str, str]:
    """Each figure of the report by its file's name, which starts with its kind."""
    if not _has_results(analysis):
        return {}
    with _any_glyphs():
        figures: dict[str, Figure | None] = {"comparison": _comparison(analysis)}
        for number, arms in enumerate(_families(analysis), 1):
            learning, training = _panels(analysis, arms)
            figures[f"curves-{number}"] = _curves(learning, arms)
            figures[f"training-{number}"] = _curves([training] if training else [], arms, shares_axis=False)
        figures["sensitivity"] = _sensitivity(analysis, _sensitivities(analysis))
        return {f"{name}.svg": page.svg(figure) for name, figure in figures.items() if figure is not None}


def draw_panels(analysis: Analysis) -> dict[str, bytes]:
    """Every plot alone, with its own legend, as a PDF."""
    if not _has_results(analysis):
        return {}
    with _any_glyphs():
        figures: dict[str, Figure | None] = {"comparison": _comparison(analysis)}
        for number, arms in enumerate(_families(analysis), 1):
            learning, training = _panels(analysis, arms)
            for panel in (*itertools.chain(*learning), *training):
                figures[f"{panel.name} by {panel.cost} {number}"] = _curves([[panel]], arms)
        for number, one in enumerate(_sensitivities(analysis), 1):
            figures[f"sensitivity to {one[0]} {number}"] = _sensitivity(analysis, [one])
        named = {re.sub(r"\W+", "-", name)[-100:]: figure for name, figure in figures.items() if figure is not None}
        return {f"{name}.pdf": page.pdf(figure) for name, figure in named.items()}


def draw_comparison(analysis: Analysis) -> dict[str, bytes]:
    """The one figure that needs no curves."""
    with _any_glyphs():
        figure = _comparison(analysis)
        return {"comparison.svg": page.svg(figure).encode(), "comparison.pdf": page.pdf(figure)}


@contextlib.contextmanager
def _any_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        yield


def _has_results(analysis: Analysis) -> bool:
    return any(row.values for row in analysis.rows) or any(p.validation for a in analysis.arms for p in a.points)


def _comparison(analysis: Analysis) -> Figure:
    rows, measure = analysis.rows, analysis.measure
    has_differences = any(row.difference for row in rows)
    figure = Figure(figsize=(10 if has_differences else 6.5, 1.2 + 0.3 * len(rows)), layout="constrained")
    left, *rest = figure.subplots(1, 1 + has_differences, sharey=True, squeeze=False)[0]
    for height, row in enumerate(rows):
        if row.result is not None:
            colour = _COLOURS[0] if row.arm.baseline else _BASELINE
            left.plot(list(row.values.values()), [height] * len(row.values), ".", color=colour, alpha=0.35, ms=7)
            reach = [[row.result.mean - row.result.low], [row.result.high - row.result.mean]]
            left.errorbar(row.result.mean, height, xerr=reach, fmt="|", color=colour, ms=11, mew=2, lw=1)
        if row.start is not None:
            left.plot(row.start, height, "x", color="#8a939c", ms=5)
        if row.difference is not None:
            colour = _VERDICTS.get(row.verdict, "#6b7580")
            rest[0].errorbar(row.difference.mean, height, xerr=row.difference.margin, fmt="o", color=colour, ms=5)
    left.set_yticks(range(len(rows)), [_short(row.arm.name) for row in rows], parse_math=False)
    left.set_ylim(len(rows) - 0.5, -0.5)
    key = "dots: seeds; bar: 95% interval"
    if any(row.start is not None for row in rows):
        key += "; cross: start"
    page.label(left, f"{notes.split_of(measure.reported)} {measure.metric}", key)
    for right in rest:
        right.axvline(0, color=_BASELINE, lw=0.8)
        page.label(right, "difference from the baseline", "paired, with corrected 95% intervals")
    return figure


def _families(analysis: Analysis) -> list[list[ArmResult]]:
    """Each baseline with its arms, in groups that have a colour each, and that split no table unless they must."""
    families = []
    for first in analysis.arms:
        tables = collections.defaultdict(list)
        for arm in analysis.arms:
            if arm.baseline == first.name:
                tables[arm.table].append(arm)
        groups: list[list[ArmResult]] = [[]] if tables or first.baseline is None else []
        for arms in tables.values():
            for start in range(0, len(arms), len(_COLOURS)):
                part = arms[start : start + len(_COLOURS)]
                if len(groups[-1]) + len(part) > len(_COLOURS):
                    groups.append([])
                groups[-1] = groups[-1] + part
        families += [[first, *group] for group in groups]
    return families


def _panels(analysis: Analysis, arms: Sequence[ArmResult]) -> tuple[list[list[_Panel]], list[_Panel]]:
    """A row of the metric against each cost for validation and for training, and the signs of training's health."""
    logs = [[read_curves(analysis.path / run) for run in analysis.reported_runs(arm).values()] for arm in arms]
    metric = logged_name(analysis.measure.metric)
    bands = {name: [band(runs, name) for runs in logs] for name in (f"eval/{metric}", f"train/{metric}")}
    bands = {name: found for name, found in bands.items() if any(found)}
    samples = any(one and one.costs["sampled tokens"].any() for found in bands.values() for one in found)
    has_tokens = any(one and one.costs["tokens"].any() for found in bands.values() for one in found)
    costs = ["steps", "seconds"]
    if samples or has_tokens:
        costs.insert(1, "sampled tokens" if samples else "tokens")
    training = (_Panel(name, "steps", [band(runs, name) for runs in logs]) for name in _OF_TRAINING)
    learning = [[_Panel(name, cost, found) for cost in costs] for name, found in bands.items()]
    return learning, [panel for panel in training if any(panel.bands) and panel.name not in bands]


def _curves(rows: Sequence[Sequence[_Panel]], arms: Sequence[ArmResult], shares_axis: bool = True) -> Figure | None:
    if not rows:
        return None
    is_alone, lines = len(rows[0]) == 1, {}
    figure = Figure(figsize=(5 if is_alone else 11, 0.6 + 2.6 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), sharey="row" if shares_axis else False, squeeze=False)
    for (name, cost, bands), axes in zip(itertools.chain(*rows), grid.flat, strict=True):
        for arm, one, colour in zip(arms, bands, (_BASELINE, *_COLOURS), strict=False):
            if one is not None:
                x, marker = one.costs[cost], "." if len(one.mean) < 12 else None
                axes.fill_between(x, one.mean - one.margin, one.mean + one.margin, color=colour, alpha=0.13, lw=0)
                (lines[arm.name],) = axes.plot(x, one.mean, color=colour, marker=marker, lw=1.4)
        title = f"{notes.split_of(name)} {name.partition('/')[2]}"
        page.label(axes, title if cost == "steps" or is_alone else "", cost)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=cost != "seconds"))
        if "tokens" in cost:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    columns = 4 if max(map(len, lines)) < 36 else 2
    _legend(figure, lines, loc="outside lower center", ncols=columns // 2 if is_alone else columns)
    return figure


def _sensitivities(analysis: Analysis) -> list[tuple[str, dict[str, _Series]]]:
    return [
        (key, dict(list(series.items())[start : start + len(_COLOURS)]))
        for key, series in _series(analysis).items()
        for start in range(0, len(series), len(_COLOURS))
    ]


def _sensitivity(analysis: Analysis, panels: Sequence[tuple[str, dict[str, _Series]]]) -> Figure | None:
    if not panels:
        return None
    columns = min(len(panels), 2)
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.9 * lines), layout="constrained")
    for number, (key, series) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, number)
        _panel(axes, series)
        page.label(axes, f"{notes.split_of(analysis.measure.choosing)} {analysis.measure.metric}", _short(key))
    return figure


def _series(analysis: Analysis) -> dict[str, dict[str, _Series]]:
    """For each setting that varies, a series for each arm that tunes it or each table that compares it."""
    found: dict[str, dict[str, _Series]] = collections.defaultdict(dict)
    for arm in analysis.arms:
        if arm.chosen is None:
            continue
        best = arm.chosen.settings
        for key in best:
            along = [p for p in arm.points if all(p.settings[k] == best[k] for k in best if k != key)]
            points = along if len(along) > 1 else arm.points
            found[key][arm.name] = _Series([(p.settings[key], p.validation) for p in points], len(along) > 1)
        for key, value in arm.compared.items():
            if type(value) in (int, float):
                others = describe({k: v for k, v in arm.compared.items() if k != key})
                label = f"{arm.table} ({others})" if others else arm.table
                found[key].setdefault(label, _Series([], True)).values.append((value, arm.chosen.validation))
    varied = {key: {n: s for n, s in by.items() if len({v for v, _ in s.values}) > 1} for key, by in found.items()}
    return {key: by_name for key, by_name in varied.items() if by_name}


def _panel(axes: Any, series: Mapping[str, _Series]) -> None:
    values = list(dict.fromkeys(value for one in series.values() for value, _ in one.values))
    # Few values are spaced evenly, which suits a grid whether it is linear, geometric or starts at 0.
    is_numeric = all(type(value) in (int, float) for value in values)
    values = sorted(values) if is_numeric else values
    to_scale = is_numeric and (len(values) > 8 or not all(one.is_slice for one in series.values()))
    lines = {}
    for number, (name, one) in enumerate(series.items()):
        shift = 0.01 * len(values) * (number - (len(series) - 1) / 2)
        points = sorted((v if to_scale else values.index(v) + shift, seen) for v, seen in one.values if seen)
        colour, style = _COLOURS[number], "o-" if one.is_slice and is_numeric else "o"
        (lines[name],) = axes.plot(
            [x for x, _ in points], [np.mean(seen) for _, seen in points], style, color=colour, ms=4, lw=1.2
        )
        # An interval from two seeds is so wide that it would hide the trend, so the seeds themselves are shown.
        for x, seen in points:
            axes.plot([x] * len(seen), seen, ".", color=colour, alpha=0.3, ms=5)
    if not to_scale:
        axes.set_xticks(range(len(values)), [_short(show(value), 18) for value in values], parse_math=False)
        axes.set_xlim(-0.4, len(values) - 0.6)
    elif values[0] > 0 and values[-1] / values[0] >= 10:
        axes.set_xscale("log")
    _legend(axes, lines, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3 if max(map(len, lines)) < 20 else 2)


def _legend(owner: Any, lines: Mapping[str, Any], **placing: Any) -> None:
    # Filled in afterwards, because matplotlib hides a label that starts with an underscore.
    legend = owner.legend(list(lines.values()), ["x"] * len(lines), fontsize=8, frameon=False, **placing)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=_short(name), parse_math=False)


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 + 1 :]}"
