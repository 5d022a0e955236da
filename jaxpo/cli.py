"""The command line. It turns flags into a dict of text; `options` checks and converts them, as it does for Python."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxpo
from jaxpo.commands.flags import HELP, read_flags, with_switches
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.methods.shortcuts import SHORTCUTS

if TYPE_CHECKING:
    from jaxpo.commands.options import Option

_USAGE = {
    "train METHOD --model NAME --data FILE --out DIR": "train, or resume; `jaxpo train --help` lists the methods",
    "data FILE --model NAME": "rows as the model will see them, and their lengths",
    "eval [RUN] --samples N": "held-out reward and pass@k, pair accuracy, or loss",
    "sample RUN": "answer the prompts that you type",
    "export RUN --out DIR": "write a run's model as a folder that transformers opens",
    "sweep FILE.toml --out DIR": "train every arm, setting and seed in the file, and compare them",
    "report DIR [DIR ... --out DIR]": "write the report of a run or a sweep now, or compare any runs",
    "plan --model NAME --topology v5e:4x4": "memory on each device of a machine, and a mesh that fits it",
    "plan FILE.toml": "how many chips each arm of a sweep needs",
    **{f"{name} {shortcut.usage}": shortcut.about for name, shortcut in SHORTCUTS.items()},
}
_EXAMPLE = "jaxpo train sft --model tiny --data sums --steps 300 --lr 3e-3 --out runs/first"
_RESUMABLE = ("train", "sweep", *SHORTCUTS)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words == ["--version"]:
        print(f"jaxpo {jaxpo.__version__}")
        return 0
    if not words or words[0] in (*HELP, "--version"):
        listed = (f"  {usage:50}{about}" for usage, about in _USAGE.items())
        print("usage: jaxpo COMMAND [--help]", "", *listed, "", "example:", f"  {_EXAMPLE}", sep="\n")
        return 0 if words else 2
    logger, handler = logging.getLogger("jaxpo"), _Warnings()
    logger.addHandler(handler)
    logger.propagate = False
    try:
        commands: dict[str, Callable[[list[str]], int | None]] = {
            "train": _train,
            "data": _data,
            "eval": _eval,
            "sample": _sample,
            "export": _export,
            "sweep": _sweep,
            "report": _report,
            "plan": _plan,
            **{name: functools.partial(_shortcut, name) for name in SHORTCUTS},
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
    flags = _flags(words)
    if not _wants_help(words):
        train.connect(with_switches(flags, train.process_options()))
    recipe = train.as_recipe(method)
    known = train.train_options(recipe, flags)  # a flag that names another recipe brings in that recipe's flags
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
    from jaxpo.commands import evaluate
    from jaxpo.methods.recipes import reader_of
    from jaxpo.runs import folder, kept

    run, words = _subject(words)
    about = f"{_summary(evaluate.evaluate)}\nWith RUN, nothing is required: all else defaults to the run's."
    reader = None
    if run is not None and folder.is_run(path := kept.locate(run).path):
        reader = reader_of(folder.read_record(path))
    if reader is not None:
        about = _summary(reader.measure)
    if (given := _parse(words, evaluate.eval_options(reader), "eval [RUN]", about)) is not None:
        print(json.dumps(evaluate.evaluate(run, **given), indent=2))


def _sample(words: list[str]) -> None:
    from jaxpo.commands import options, sample

    model, words = _subject(words)
    known = {"prompt": options.Option("prompt", str | None, None, "One prompt.")} | sample.sample_options()
    if (given := _parse(words, known, "sample RUN|MODEL", _summary(sample.Answers))) is None:
        return
    require(model, "Name the run or the model first: jaxpo sample RUN.")
    prompt = given.pop("prompt", None)
    answers = sample.sampler(str(model), given)
    for text in _typed_lines() if prompt is None else [prompt]:
        try:
            print(*answers(text), sep="\n---\n", flush=True)
        except InputError as error:
            if prompt is not None or not sys.stdin.isatty():
                raise
            print(f"jaxpo: error: {error}", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    """Until the input ends, as it does at Ctrl-D."""
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else ""):
                yield line


def _shortcut(name: str, words: list[str]) -> None:
    from jaxpo.commands import options, train

    recipe, own = train.as_recipe(name), importlib.import_module(SHORTCUTS[name].module)
    defaults = own.defaults(_flags(words))
    known = train.train_options(recipe)
    known |= {option: dataclasses.replace(known[option], default=value) for option, value in defaults.items()}
    if (given := _parse(words, known, name, _summary(recipe))) is not None:
        own.check(given, options.options_of(train.Training))
        print(own.summary(train.train(name, **defaults | given).metrics))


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
    from jaxpo.commands import options
    from jaxpo.methods.recipes import reader_of
    from jaxpo.runs import folder
    from jaxpo.runs.report import write_report
    from jaxpo.sweeps import record, report

    names = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    about = "Write a run's report.html, or a sweep's with its tables and results.csv. With --out, compare any runs."
    known = {name: own for name, own in options.options_of(report.report).items() if name != "path"}
    if (given := _parse(words[len(names) :], known, "report DIR [DIR ...]", about)) is None:
        return
    require(names, "Give the folder of a run or a sweep first: jaxpo report DIR.")
    name, *others = names
    if others or given or Path(name).expanduser().is_file():
        results = report.report(name, *others, **options.resolve(known, given, "report").values)
        print(results)
        if results.path.is_dir():
            print(results.report)
        return
    path = folder.locate(str(name))
    if record.is_sweep(path):
        results = report.report(path)
        print(results, results.report, sep="\n")
    else:
        require(folder.is_run(path), f"{name} is not a jaxpo run folder, nor a sweep's.")
        print(write_report(path, reader_of(folder.read_record(path))))


def _plan(words: list[str]) -> int:
    import jax

    from jaxpo.commands import options
    from jaxpo.planning import plan, study

    jax.config.update("jax_platforms", "cpu")  # an accelerator that is present may be training
    file, words = _subject(words)
    kind, usage = (plan.Question, "plan") if file is None else (study.Study, "plan FILE.toml")
    known = options.options_of(kind)
    if (given := _parse(words, known, usage, _summary(kind))) is None:
        return 0
    question = options.resolve(known, given, usage).call(kind)
    text, fits = plan.answer(question) if file is None else study.answer(file, question)
    print(text)
    return 0 if fits else 1


def _subject(words: list[str]) -> tuple[str | None, list[str]]:
    return (words[0], words[1:]) if words and not words[0].startswith("-") else (None, words)


def _wants_help(words: Sequence[str]) -> bool:
    return any(word in HELP for word in words)


def _flags(words: Sequence[str]) -> dict[str, str | None]:
    """Beside `--help`, a mistake is passed over."""
    try:
        return read_flags([word for word in words if word not in HELP])
    except InputError:
        if _wants_help(words):
            return {}
        raise


def _summary(function: Any) -> str:
    return (function.__doc__ or "").strip().partition("\n")[0]


def _parse(words: list[str], options: Mapping[str, "Option"], usage: str, about: str) -> dict[str, str] | None:
    """Flags as text, or None after printing the help."""
    if _wants_help(words):
        from jaxpo.commands.help import help_text

        with contextlib.suppress(BrokenPipeError):  # a reader such as `head` has had enough
            print(help_text(usage, about, options, show_all="--help-all" in words), flush=True)
        return None
    return with_switches(read_flags(words), options)
