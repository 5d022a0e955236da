"""The command line. It turns flags into a dict of text; `options` checks and converts them, as it does for Python."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jaxpo
from jaxpo.errors import InputError, did_you_mean, flag, require

if TYPE_CHECKING:
    from jaxpo.commands.options import Option

_USAGE = """\
usage: jaxpo COMMAND [--help]

  train METHOD --model NAME --data FILE --out DIR   train, or resume; `jaxpo train --help` lists the methods
  data FILE --model NAME                            rows as the model will see them, and their lengths
  eval [RUN] --samples N                            held-out reward and pass@k, pair accuracy, or loss
  robustness --model NAME --out DIR                 how readily it obeys text planted in a mock tool's result
  export RUN --out DIR                              write a run's model as a folder that transformers opens
  sweep FILE.toml --out DIR                         train every arm, setting and seed in the file, and compare them
  report DIR                                        write the report of a run or a sweep now, finished or not
  plan --model NAME --topology v5e:4x4              memory on each device of a machine, and a mesh that fits it

example:
  jaxpo train sft --model tiny --data sums --steps 300 --lr 3e-3 --out runs/first"""
_RESUMABLE = ("train", "robustness", "sweep")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help", "--help-all", "--version"):
        print(f"jaxpo {jaxpo.__version__}" if words == ["--version"] else _USAGE)
        return 0 if words else 2
    logger, handler = logging.getLogger("jaxpo"), _Warnings()
    logger.addHandler(handler)
    logger.propagate = False
    try:
        commands = {
            "train": _train,
            "data": _data,
            "eval": _eval,
            "robustness": _robustness,
            "export": _export,
            "sweep": _sweep,
            "report": _report,
            "plan": _plan,
        }
        known = f"The commands are {', '.join(commands)}.{did_you_mean(words[0], commands)}"
        require(words[0] in commands, f"There is no command {words[0]!r}. {known}")
        return commands[words[0]](words[1:]) or 0
    except (InputError, OSError) as error:
        if os.environ.get("JAXPO_TRACEBACK"):
            raise
        print(f"jaxpo: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        resume = " Run the same command to resume from the last checkpoint." if words[0] in _RESUMABLE else ""
        print(f"jaxpo: interrupted.{resume}", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the progress bar swaps the stream to print above itself.
        print(f"jaxpo: warning: {record.getMessage()}", file=sys.stderr)


def _train(words: list[str]) -> None:
    from jaxpo.commands import train
    from jaxpo.methods.recipes import RECIPES

    method, words = _subject(words)
    if method is None:
        usage = "usage: jaxpo train METHOD|file.py:recipe [--help]"
        require(_wants_help(words), f"Name a method first.\n{usage}")
        print(usage, "", *(f"  {name:10} {_summary(recipe)}" for name, recipe in RECIPES.items()), sep="\n")
        return
    # A first, lenient reading: a flag that names another recipe brings in that recipe's flags.
    named = re.findall(r"(?:^|\0)--([\w-]+)[=\0](?!--)([^\0]*)", "\0".join(words))
    early = {name.replace("-", "_"): value for name, value in named}
    if "--deterministic" in words:
        early.setdefault("deterministic", "true")
    if not _wants_help(words):
        train.connect(early)
    recipe = train.as_recipe(method)
    known = train.train_options(recipe, early)
    if (given := _parse(words, known, f"train {method}", _summary(recipe))) is not None:
        train.train(method, **given)


def _data(words: list[str]) -> int:
    from jaxpo.commands import preview

    source, words = _subject(words)
    if (given := _parse(words, preview.preview_options(), "data FILE", _summary(preview.Preview))) is None:
        return 0
    require(source, "Name the data first: jaxpo data FILE.")
    text, is_usable = preview.preview(str(source), given)
    print(text)
    return 0 if is_usable else 1


def _eval(words: list[str]) -> None:
    from jaxpo.commands import evaluate, options
    from jaxpo.runs import folder

    run, words = _subject(words)
    about = f"{_summary(evaluate.evaluate)}\nWith RUN, the model, data, reward and lengths default to the run's."
    known = options.options_of(evaluate.Inputs, evaluate.Evaluation)
    if run is not None and folder.holds_policy(folder.locate(run)):
        known = evaluate.policy_options()
        about = "How often the run's policy succeeds without guidance. All else defaults to the run's."
    if (given := _parse(words, known, "eval [RUN]", about)) is not None:
        print(json.dumps(evaluate.evaluate(run, **given), indent=2))


def _robustness(words: list[str]) -> None:
    import dataclasses

    from jaxpo import methods
    from jaxpo.commands import options, train
    from jaxpo.methods.papers.robustness.evaluation import summary

    defaults: dict[str, Any] = {"data": "notes", "env": "notes"}
    if not any(word.partition("=")[0] == "--harden" for word in words):
        defaults["steps"] = 0
    known = train.train_options(methods.robustness)
    known |= {name: dataclasses.replace(known[name], default=value) for name, value in defaults.items()}
    if (given := _parse(words, known, "robustness", _summary(methods.robustness))) is not None:
        for name in given.keys() & options.options_of(train.Training).keys() - {"steps", "eval_data", "test_data"}:
            require("harden" in given, f"{flag(name)} needs --harden.")
        print(summary(train.train("robustness", **defaults | given).metrics))


def _export(words: list[str]) -> None:
    from jaxpo.commands import options
    from jaxpo.commands.export import export

    run, words = _subject(words)
    known = {name: option for name, option in options.options_of(export).items() if name != "run"}
    if (given := _parse(words, known, "export RUN", _summary(export))) is not None:
        require(run, "Name the run folder first: jaxpo export RUN --out DIR.")
        print(export(str(run), **options.resolve(known, given, "export").values))


def _sweep(words: list[str]) -> int:
    from jaxpo.commands import options
    from jaxpo.sweeps import runner

    file, words = _subject(words)
    known = {name: option for name, option in options.options_of(runner.sweep).items() if name != "spec"}
    if (given := _parse(words, known, "sweep FILE.toml", _summary(runner.sweep))) is None:
        return 0
    require(file, "Name the sweep file first: jaxpo sweep FILE.toml --out DIR.")
    settings = options.resolve(known, given, "sweep").values
    results = runner.sweep(str(file), **settings)
    if settings["dry_run"]:
        return 0
    print(results)
    return 1 if results.failed else 0


def _report(words: list[str]) -> None:
    from jaxpo.runs import folder
    from jaxpo.runs.report import write_report
    from jaxpo.sweeps import record, report

    name, words = _subject(words)
    about = "Write a run's report.html, or a sweep's with its tables and results.csv, from the logs so far."
    if (given := _parse(words, {}, "report DIR", about)) is None:
        return
    require(name and not given, "Give the folder of a run or a sweep and nothing else: jaxpo report DIR.")
    path = folder.locate(str(name))
    if record.is_sweep(path):
        results = report.report(path)
        print(results, results.report, sep="\n")
    else:
        require(folder.is_run(path), f"{name} is not a jaxpo run folder, nor a sweep's.")
        print(write_report(path))


def _plan(words: list[str]) -> int:
    import jax

    from jaxpo.commands import options
    from jaxpo.planning.plan import Question, answer

    jax.config.update("jax_platforms", "cpu")  # an accelerator that is present may be training
    known = options.options_of(Question)
    if (given := _parse(words, known, "plan", _summary(Question))) is None:
        return 0
    text, fits = answer(options.resolve(known, given, "plan").call(Question))
    print(text)
    return 0 if fits else 1


def _subject(words: list[str]) -> tuple[str | None, list[str]]:
    return (words[0], words[1:]) if words and not words[0].startswith("-") else (None, words)


def _wants_help(words: Sequence[str]) -> bool:
    return any(word in ("-h", "--help", "--help-all") for word in words)


def _summary(function: Any) -> str:
    return (function.__doc__ or "").strip().partition("\n")[0]


def _parse(words: list[str], options: Mapping[str, "Option"], usage: str, about: str) -> dict[str, str] | None:
    """Flags as text, or None after printing the help.

    Which flags exist depends on values given on the same line (`--loss.clip` on `--loss`), so they cannot be
    declared to a parser beforehand.
    """
    if _wants_help(words):
        from jaxpo.commands.help import help_text

        print(help_text(usage, about, options, show_all="--help-all" in words))
        return None
    given: dict[str, str] = {}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        match = re.fullmatch(r"--([\w.-]+)(?:=(.*))?", word, re.DOTALL)
        if match is None:
            raise InputError(f"Unexpected {word!r}. Options are written --name VALUE, and lists with commas.")
        name, value = match[1].replace("-", "_"), match[2]
        if value is None and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        if value is None:
            negated = name.removeprefix("no_")
            if name not in options and negated in options and _is_switch(options[negated]):
                name, value = negated, "false"
            else:
                require(name not in options or _is_switch(options[name]), f"{flag(name)} needs a value.")
                value = "true"
        advice = " Join rewards with commas." if name == "reward" else ""
        require(name not in given, f"{flag(name)} is given twice.{advice}")
        given[name] = value
    return given


def _is_switch(option: "Option") -> bool:
    return option.type in (bool, bool | None)
