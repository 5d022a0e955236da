"""Draw forest.svg: each paper's claim beside the effect that its study measured. It trains nothing."""

import tomllib
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

import jaxpo

HERE = Path(__file__).parent
COLOURS = {"better": "#009e73", "worse": "#d55e00"}

if __name__ == "__main__":
    claims = tomllib.loads((HERE / "claims.toml").read_text())["claims"]
    figure = Figure(figsize=(9, 1.3 + 0.34 * len(claims)), layout="constrained")
    axes = figure.subplots()
    for height, claim in enumerate(claims):
        arm = jaxpo.Results(HERE / claim["study"] / "results.json.gz").arms.loc[claim["arm"]]
        colour, margin = COLOURS.get(arm.verdict, "#6b7580"), arm.difference_high - arm.difference
        measured = axes.errorbar(arm.difference, height, xerr=margin, fmt="o", color=colour, ms=5)
        if "gain" in claim:
            (claimed,) = axes.plot(claim["gain"], height - 0.28, "v", color="#30363d", ms=5)
    axes.axvline(0, color="#30363d", lw=0.8)
    axes.set_yticks(range(len(claims)), [claim["label"] for claim in claims])
    axes.set(ylim=(len(claims) - 0.5, -0.7), xlabel="gain in the share of test tasks that succeed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", alpha=0.2)
    labels = ["measured here, with its 95% interval", "claimed by the paper"]
    figure.legend([measured, claimed], labels, loc="outside lower right", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "forest"}):
        figure.savefig(HERE / "forest.svg", metadata={"Date": None})
