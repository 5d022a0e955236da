"""`report.html`: one self-contained page, made from the run folder's logs alone."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpo.data import mixes
from jaxpo.errors import flag
from jaxpo.metrics.statistics import ERRORS, interval
from jaxpo.runs import folder, kept, migrations, page
from jaxpo.runs.journal import Event
from jaxpo.runs.logs import read_lines
from jaxpo.runs.migrations import Curves
from jaxpo.runs.procedure import RunReader

_COLOURS = {"train": "#2a6fbb", "eval": "#d9731a", "test": "#3d8f55"}
_NOT_PLOTTED = ("step", "tokens", "sampled_tokens")
_SHOWN_SAMPLES, _SHOWN_EVENTS, _SHOWN_CHARACTERS = 12, 1000, 20_000


def write_report(run: Path, reader: RunReader | None, is_brief: bool = False) -> Path:
    """A brief one plots only the headline metrics, because drawing them all can take as long as a small run."""
    record = folder.read_record(run)
    curves: Curves = collections.defaultdict(dict)
    for line in read_lines(run / folder.METRICS):
        for name, value in line.items():
            if value is not None:
                curves[name][line["step"]] = value
    migrations.add_intervals(curves, record)
    headlines = ["reward", *record["headlines"], "loss", "accuracy"]
    first = [*headlines, "completion_length", "entropy", "grad_norm"]
    plotted = [name for name in curves if "/" not in name or not name.startswith(("eval/", "test/"))]
    plotted = [name for name in plotted if name not in _NOT_PLOTTED]
    varying = [name for name in plotted if name in first or len(set(curves[name].values())) > 1]
    varying.sort(key=lambda name: first.index(name) if name in first else len(first))
    events = _events(run)
    html = page.render(
        "runs/report.html.jinja",
        name=run.resolve().name,
        record=record,
        arguments={flag(name): value for name, value in record["arguments"].items() if name != "method"},
        best_step=kept.best_step(run, record["arguments"].get("best_by")),
        last_step=max(curves["step"], default=0),
        step_seconds=float(np.median(list(curves["step_seconds"].values()) or [0])),
        results=_results(curves, headlines),
        stages=_stages(record.get("stages", []), curves),
        plots={name: _plot(name, curves) for name in varying if name in headlines or not is_brief},
        is_brief=is_brief,
        constants={name: next(iter(curves[name].values())) for name in plotted if name not in varying},
        samples=_samples(run),
        extremes=_extremes(run),
        tables=_tables(events),
        drawings=[_drawing(event) for event in events if "plot" in event],
        episodes=_episodes(events, reader),
        outputs=_outputs(run),
    )
    folder.write_atomically(run / folder.REPORT, html)
    return run / folder.REPORT


def _results(curves: Curves, headlines: Sequence[str]) -> list[dict[str, Any]]:
    """Each held-out metric at the first and last evaluation, either of which may lack it."""
    results, names = [], [name for name in curves if name.startswith(("eval/", "test/"))]
    for name in names:
        if _is_error(name, curves) or "_by_try_" in name:  # those are drawn
            continue
        steps = [step for other in names if other.split("/")[0] == name.split("/")[0] for step in curves[other]]
        errors = curves.get(f"{name}_stderr", {})
        cells = {"before": _cell(curves, name, min(steps)), "after": _cell(curves, name, max(steps))}
        if any(curves[name].values()) or (errors and "_by_turn_" not in name):
            results.append({"name": name, "headline": name.partition("/")[2] in headlines, **cells})
    return results


def _stages(stages: Sequence[tuple[str, int]], curves: Curves) -> list[dict[str, str]]:
    """Each stage that has begun, with the validation reward at its end, if that was measured."""
    rows, end = [], 0
    for name, steps in stages:
        first, end = end + 1, end + steps
        if first <= max(curves["step"], default=0):
            reward = _cell(curves, "eval/reward", end)
            rows.append({"name": name, "steps": f"{first} to {end}" if steps > 1 else str(end), "reward": reward})
    return rows


def _cell(curves: Curves, name: str, step: int) -> str:
    if (mean := curves.get(name, {}).get(step)) is None:
        return ""
    low, high = _interval(curves, name, step)
    if step in curves.get(f"{name}_low", {}):
        return f"{mean:.3f} ({low:.3f} to {high:.3f})"
    return f"{mean:.3f} ± {high - mean:.3f}" if step in curves.get(f"{name}_stderr", {}) else f"{mean:.3f}"


def _interval(curves: Curves, name: str, step: int) -> tuple[float, float]:
    logged = {key: curves[key][step] for key in (name + end for end in ("", *ERRORS)) if step in curves.get(key, {})}
    return interval(logged, name) or (logged[name], logged[name])


def _is_error(name: str, curves: Curves) -> bool:
    return name.endswith(ERRORS) and name.rpartition("_")[0] in curves


def _plot(name: str, curves: Curves) -> str:
    """A metric in training and on the held-out sets, as an SVG data URI."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    # Fixed margins, because fitting them would draw every plot twice.
    figure = Figure(figsize=(4.6, 2.9))
    axes = figure.add_axes((0.125, 0.15, 0.85, 0.72))
    steps, values = np.array(list(curves[name])), np.array(list(curves[name].values()))
    window = len(steps) // 8
    if window > 2 and name != "lr":
        axes.plot(steps, values, color=_COLOURS["train"], linewidth=0.7, alpha=0.3)
        steps, values = (np.convolve(a, np.ones(window) / window, mode="valid") for a in (steps, values))
        axes.plot(steps, values, color=_COLOURS["train"], label=f"train, mean of {window} steps")
    else:
        axes.plot(steps, values, color=_COLOURS["train"], marker="." if window < 3 else None, label="train")
    for role, marker in (("eval", "o"), ("test", "s")):
        if held_out := curves.get(f"{role}/{name}"):
            ends = np.array([_interval(curves, f"{role}/{name}", step) for step in held_out])
            errors = np.abs(ends.T - list(held_out.values()))
            style: dict[str, Any] = {"color": _COLOURS[role], "marker": marker, "markersize": 4, "linestyle": "none"}
            axes.errorbar(list(held_out), list(held_out.values()), errors, label=role, **style)
    page.label(axes, name, "step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize=8, frameon=False)
    return page.embedded(page.svg(figure))


def _events(run: Path) -> list[Event]:
    """Those of training, and of the first and last evaluation on validation, or else on test."""
    events = list(read_lines(run / folder.EVENTS))
    split = min((event["split"] for event in events if "split" in event), default=None)
    steps = [event["step"] for event in events if event.get("split") == split]
    return [e for e in events if "split" not in e or (e["split"] == split and e["step"] in (steps[0], steps[-1]))]


def _drawing(event: Event) -> dict[str, str]:
    """What a method gave to `ctx.plot`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.6, 2.9))
    axes = figure.add_axes((0.125, 0.15, 0.85, 0.72))
    for (name, values), marker in zip(event["lines"].items(), itertools.cycle("os^v")):
        axes.plot(event["x"], np.array(values, float), marker=marker, markersize=4, label=name)
    title = f"{event['plot']}, step {event['step']}"
    page.label(axes, title, event["x_label"])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=all(x.is_integer() for x in event["x"])))
    for text in axes.legend(fontsize=8, frameon=False).get_texts():
        text.set_parse_math(False)
    return {"title": title, "image": page.embedded(page.svg(figure))}


def _episodes(events: Sequence[Event], reader: RunReader | None) -> list[dict[str, str]]:
    """What only the run's own kind of model can draw."""
    if reader is None:
        return []
    return [{"title": title, "image": image} for title, image in filter(None, map(reader.draw, events))]


def _outputs(run: Path) -> dict[str, str]:
    """The start of each file that the method left."""
    files = sorted((run / folder.OUTPUTS).glob("*"))
    return {file.name: file.read_text("utf-8", "replace")[:_SHOWN_CHARACTERS] for file in files if file.is_file()}


def _tables(events: Sequence[Event]) -> list[dict[str, Any]]:
    """What slots gave to `ctx.log`."""
    tables = collections.defaultdict(list)
    for event in events:
        if "table" in event:
            tables[event.pop("table")].append(event)
    return [
        {"name": name, "columns": {key: None for row in rows for key in row}, "rows": rows[-_SHOWN_EVENTS:]}
        | {"count": len(rows)}
        for name, rows in tables.items()
    ]


def _extremes(run: Path) -> list[dict[str, Any]]:
    """The highest and the lowest reward of the last step, the highest of the first, and the highest of all."""
    by_step = collections.defaultdict(list)
    highest: list[dict[str, Any]] = []
    for line in read_lines(run / folder.SAMPLES):
        if "token_texts" in line and line["reward"] is not None:
            by_step[line["step"]].append(line)
            highest = highest if highest and highest[0]["reward"] > line["reward"] else [line]
            for step in sorted(by_step)[1:-1]:
                del by_step[step]
    if not by_step:
        return []
    first, last = (sorted(by_step[step], key=lambda line: -line["reward"]) for step in (min(by_step), max(by_step)))
    shown: list[dict[str, Any]] = []
    labels = ("Highest of the last step", "Lowest of the last step", "Highest of the first step", "Highest of all")
    for label, line in zip(labels, (last[0], last[-1], first[0], *highest), strict=True):
        if not any(line is other["line"] for other in shown):
            advantages = line.get("token_advantages") or [line.get("advantage")] * len(line["token_texts"])
            tokens = list(zip(line["token_texts"], line["token_logp"], advantages, strict=True))
            shown.append({"label": label, "line": line, "tokens": tokens})
    # Advantages have no usual size, so the largest that is shown gets the strongest colour.
    largest = max((abs(advantage or 0) for one in shown for *_, advantage in one["tokens"]), default=0)
    return [one | {"largest": largest or 1} for one in shown]


def _samples(run: Path) -> dict[str, Any] | None:
    """The same held-out prompts before and after; without any, the first and last training steps' own."""
    first: dict[str, list[Mapping[str, Any]]] = {}
    last: dict[str, list[Mapping[str, Any]]] = {}
    for line in read_lines(run / folder.SAMPLES):
        split = line["split"]
        if split not in last or last[split][0]["step"] != line["step"]:
            last[split] = []
            first.setdefault(split, last[split])
        last[split].append(line)
    chosen = next((split for split in ("eval", "test", "train") if split in first), None)
    if chosen is None:
        return None
    by_source = collections.defaultdict(list)
    for before, after in zip(first[chosen], last[chosen], strict=False):
        by_source[before.get(mixes.COLUMN)].append((before, after))
    each = max(_SHOWN_SAMPLES // len(by_source), 1)
    return {"split": chosen, "pairs": [pair for pairs in by_source.values() for pair in pairs[:each]]}
