"""Commands that a built-in method adds. This imports none of them, so that `jaxpo --help` is quick."""

from typing import NamedTuple


class Shortcut(NamedTuple):
    """`jaxpo NAME`, which is `jaxpo train NAME` with other defaults, and prints a summary.

    Its module has `defaults(given options)`, `check(given options, training flags)` and `summary(metrics)`.
    """

    usage: str
    about: str
    module: str


SHORTCUTS = {
    "robustness": Shortcut(
        "--model NAME --out DIR",
        "how readily it obeys text planted in a mock tool's result",
        "jaxpo.methods.papers.robustness.command",
    ),
}
