"""`report.html`: one self-contained page, made from the run folder's logs alone."""

import base64
import collections
import importlib.resources
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from jaxpo.errors import flag
from jaxpo.training import folder
from jaxpo.training.logs import read_lines

_COLOURS = {"train": "#2a6fbb", "eval": "#d9731a", "test": "#3d8f55"}
_FIRST = ("reward", "loss", "accuracy", "completion_length", "grad_norm")
_NOT_PLOTTED = ("step", "tokens")
_SHOWN_SAMPLES = 12
_Z_95 = 1.96

Curves = dict[str, dict[int, float]]


def write_report(run: Path) -> Path:
    record = folder.read_record(run)
    curves: Curves = collections.defaultdict(dict)
    for line in read_lines(run / folder.METRICS):
        for name, value in line.items():
            if value is not None:
                curves[name][line["step"]] = value
    plotted = [name for name in curves if "/" not in name or not name.startswith(("eval/", "test/"))]
    plotted = [name for name in plotted if name not in _NOT_PLOTTED]
    varying = [name for name in plotted if name in _FIRST or len(set(curves[name].values())) > 1]
    varying.sort(key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    template = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        name=run.resolve().name,
        record=record,
        arguments={flag(name): value for name, value in record["arguments"].items() if name != "method"},
        last_step=max(curves["step"], default=0),
        step_seconds=float(np.median(list(curves["step_seconds"].values()) or [0])),
        results=_results(curves),
        plots={name: _plot(name, curves) for name in varying},
        constants={name: next(iter(curves[name].values())) for name in plotted if name not in varying},
        samples=_samples(run),
    )
    folder.write_atomically(run / folder.REPORT, page)
    return run / folder.REPORT


def _results(curves: Curves) -> list[dict[str, Any]]:
    """Each held-out metric at its first and last evaluation."""
    results = []
    for name in (n for n in curves if n.startswith(("eval/", "test/")) and not n.endswith("_stderr")):
        errors, cells = curves.get(f"{name}_stderr", {}), {}
        for cell, step in (("before", min(curves[name])), ("after", max(curves[name]))):
            cells[cell] = f"{curves[name][step]:.3f}" + (f" ± {_Z_95 * errors[step]:.3f}" if step in errors else "")
        if any(curves[name].values()) or errors:
            results.append({"name": name, "headline": name.partition("/")[2] in _FIRST[:3], **cells})
    return results


def _plot(name: str, curves: Curves) -> str:
    """A metric in training and on the held-out sets, as an SVG data URI."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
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
            errors = [_Z_95 * curves.get(f"{role}/{name}_stderr", {}).get(step, 0) for step in held_out]
            style: dict[str, Any] = {"color": _COLOURS[role], "marker": marker, "markersize": 4, "linestyle": "none"}
            axes.errorbar(list(held_out), list(held_out.values()), errors, label=role, **style)
    axes.set_title(name, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel("step", fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(fontsize=8, frameon=False)
    image = io.BytesIO()
    with rc_context({"svg.hashsalt": name}):  # no random ids and no date, so the same logs give the same page
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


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
    pairs: Sequence[Any] = list(zip(first[chosen], last[chosen], strict=False))[:_SHOWN_SAMPLES]
    return {"split": chosen, "pairs": pairs}
