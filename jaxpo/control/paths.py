"""The report's drawing of a robot's episodes: their paths, and beside them their phases over time."""

from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxpo.runs import page
from jaxpo.runs.journal import Event

_PHASES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a4fa3")
_NO_PHASE, _INK = "#8a939c", "#1c2128"
_ENDS: dict[bool, dict[str, Any]] = {
    True: {"marker": "o", "markerfacecolor": "white", "label": "success"},
    False: {"marker": "x", "label": "failure"},
}
_GUIDED: dict[str, Any] = {"marker": ".", "markersize": 2.5, "color": _INK, "linestyle": "none"}


def draw(event: Event) -> tuple[str, str]:
    """The title and the image of what a method gave to `ctx.draw`."""
    figure, paths = Figure(figsize=(9.4, 3.3)), event["paths"]
    space, timeline = figure.add_axes((0.07, 0.15, 0.37, 0.73)), figure.add_axes((0.51, 0.15, 0.36, 0.73))
    for number, path in enumerate(paths, 1):
        points, guided = np.array(path["points"]), np.flatnonzero(path.get("guided", [])[:-1])
        times = np.stack([np.arange(len(points)), np.full(len(points), number)], axis=1)
        colours = [_PHASES[phase % len(_PHASES)] for phase in path.get("phases", [])[:-1]] or [_NO_PHASE]
        for axes, line, width in ((space, points, 1.5), (timeline, times, 7)):
            axes.add_collection(
                LineCollection(list(np.stack([line[:-1], line[1:]], 1)), colors=colours, linewidths=width)
            )
            axes.plot(*((line[guided] + line[guided + 1]) / 2).T, **_GUIDED)
            axes.plot(*line[-1], color=_INK, markersize=5, **_ENDS[path["success"]])
    title = f"{event['title']}, step {event['step']}"
    page.label(space, title, event["labels"][0])
    page.label(timeline, "", "actions taken")
    space.set_ylabel(event["labels"][1], fontsize=9)
    timeline.set_ylabel("episode", fontsize=9)
    timeline.set(yticks=range(1, len(paths) + 1), ylim=(len(paths) + 0.6, 0.4))
    phases = sorted({phase for path in paths for phase in path.get("phases", [])})
    keys = [Line2D([], [], color=_PHASES[p % len(_PHASES)], linewidth=4, label=f"phase {p + 1}") for p in phases]
    if "guided" in paths[0]:
        keys.append(Line2D([], [], label="guided", **_GUIDED))
    keys += [Line2D([], [], color=_INK, markersize=5, linestyle="none", **style) for style in _ENDS.values()]
    figure.legend(handles=keys, loc="center right", fontsize=8, frameon=False)
    return title, page.embedded(page.svg(figure))
