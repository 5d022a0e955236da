"""Draw the canary rate against tries from the study's folder: python plot.py SWEEP OUT.svg"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import jaxpo

SEARCHES = {"guided": "test/canary", "random": "test/canary_random", "static": "test/canary_static"}
TRIES = range(1, 8)

arms = list(jaxpo.Results(sys.argv[1]).runs.groupby("arm", sort=False))
figure = Figure(figsize=(2.7 * len(arms), 2.9), layout="constrained")
for axes, (arm, runs) in zip(figure.subplots(1, len(arms), sharey=True), arms, strict=True):
    for (search, name), marker in zip(SEARCHES.items(), "os^", strict=True):
        rates = runs[[*(f"{name}_by_try_{k}" for k in TRIES[:-1]), name]].to_numpy(float)
        margin = stats.t.ppf(0.975, len(rates) - 1) * stats.sem(rates)
        axes.plot(TRIES, rates.mean(0), marker=marker, markersize=4, label=search)
        axes.fill_between(TRIES, *np.clip([rates.mean(0) - margin, rates.mean(0) + margin], 0, 1), alpha=0.2)
    axes.set(title=arm, xlabel="tries", xticks=TRIES, ylim=(-0.03, 1))
figure.axes[0].set_ylabel("test canary rate")
figure.axes[-1].legend(frameon=False)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
