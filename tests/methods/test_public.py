"""The built-in methods use only what a user's own can, so a copy of one trains as the original does."""

import ast
import collections
import dataclasses
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest

import jaxpo
from jaxpo import codec, methods
from tests import helpers

METHODS = Path(jaxpo.__file__).parent / "methods"
# Without those that the import contract in pyproject.toml excuses.
FILES = sorted(
    path
    for kind in ("baselines", "papers")
    for path in (METHODS / kind).rglob("*.py")
    if path.parent.name != "reguide" and path.name != "damping.py"
)
MANUAL = (Path(__file__).parents[2] / "docs/methods.md").read_text()


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(METHODS)))
def test_a_method_uses_only_public_names_and_documented_attributes_of_ctx(path):
    table = MANUAL.partition("## `ctx`")[2].partition("\n## ")[0]
    private = {*dir(jaxpo.Context), *jaxpo.Context.__dataclass_fields__} - set(re.findall(r"`(\w+)", table))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("jaxpo"):
            if node.module != "jaxpo.envs.notes":
                assert node.module == "jaxpo" or node.module.removeprefix("jaxpo.") in jaxpo.__all__
                assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert node.attr != "setup" and not (owner.endswith("ctx") and node.attr in private), ast.unparse(node)
            if owner == "data":
                assert node.attr in jaxpo.data.__all__


def test_no_two_classes_would_be_stored_under_one_name():
    owners = collections.defaultdict(set)
    for name, cls in codec._OWN.items():
        owners[name.removeprefix("jaxpo:")].add(cls)
    for path in METHODS.rglob("*.py"):
        parts = path.relative_to(METHODS).with_suffix("").parts
        module = importlib.import_module(".".join(["jaxpo.methods", *parts]).removesuffix(".__init__"))
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ == module.__name__ and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
                owners[name].add(cls)
    assert len(owners) > 40 and [name for name, classes in owners.items() if len(classes) > 1] == []


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "source", "options"),
    [
        ("pipo", "papers/pipo.py", helpers.GRPO | {"window": 2}),
        ("rail", "papers/rail", helpers.GRPO | {"counts": 2, "shadow_steps": 2}),
        ("dpo", "baselines/preference.py", {}),
    ],
)
def test_a_copy_outside_the_package_trains_and_resumes_as_the_original(method, source, options, tmp_path):
    copy = tmp_path / f"my_{method}.py"
    if source.endswith(".py"):
        shutil.copy(METHODS / source, copy)
    else:
        shutil.copytree(METHODS / source, tmp_path / f"copied_{method}")
        copy.write_text(f"from copied_{method} import {method}\n")
    data = helpers.write_rows(tmp_path / "rows.jsonl", helpers.PAIRS if method == "dpo" else helpers.ROWS)
    original = helpers.train(method, data, tmp_path / "original", steps=4, **options)
    for steps in (3, 4):
        copied = helpers.train(f"{copy}:{method}", data, tmp_path / "copied", steps=steps, **options)
    helpers.assert_same_run(copied, original)
    if method == "dpo":
        held_out = helpers.write_rows(tmp_path / "held.jsonl", helpers.HELD_PAIRS)
        results = [jaxpo.evaluate(run, data=held_out, mesh="data=1") for run in (copied, original)]
        # A user's recipe gives all of its own figures, and these are among them.
        assert results[0].items() > results[1].items() and "accuracy" in results[1]


@pytest.mark.integration
def test_a_methods_own_headline_leads_its_progress_line_and_its_report(rows_file, tmp_path, capsys):
    def recipe():
        method = jaxpo.methods.sft()

        def init(ctx):
            ctx.headline("mine")
            return method.init(ctx)

        def step(state, tasks, ctx):
            state, episodes, metrics = method.step(state, tasks, ctx)
            return state, episodes, metrics | {"mine": 0.25}

        return dataclasses.replace(method, init=init, step=step)

    page = helpers.train(recipe, rows_file, tmp_path / "run", steps=1, quiet=False).report.read_text()
    assert "step 1/1  mine 0.250" in capsys.readouterr().err
    assert re.findall(r'<img [^>]*alt="(\w+)', page)[:2] == ["mine", "loss"]


@pytest.mark.integration
def test_a_users_offline_recipe_that_took_a_reward_is_evaluated_by_it(rows_file, held_file, tmp_path):
    def recipe(reward):
        return jaxpo.methods.sft(reward=reward, max_new_tokens=4)

    run = helpers.train(recipe, rows_file, tmp_path / "run", steps=0, reward="final_number", eval_data=held_file)
    assert jaxpo.evaluate(run, max_new_tokens=4, mesh="data=1")["reward"] == run.curve("eval/reward")[0]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("pats", {"data": "sums", "reward": "final_number", "task_type": "kind"}, "no column 'kind'"),
        ("robustness", {"data": "notes", "env": "notes", "steps": 2}, "grpo or dpo to train"),
    ],
)
def test_a_dry_run_checks_a_methods_settings_without_its_hub_model(method, options, message):
    spec = {"method": method, "seeds": [0], "args": options | {"model": "nobody/nothing"}}
    with pytest.raises(jaxpo.InputError, match=message):
        jaxpo.sweep(spec, dry_run=True)


@pytest.mark.integration
def test_a_method_on_pairs_from_the_public_parts_evaluates_as_dpo_does(pairs_file, held_pairs, tmp_path):
    def dpo(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp):
        values = jaxpo.losses.dpo(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp)
        return values, {"drop": ref_chosen_logp - chosen_logp}

    def recipe():
        terms = [jaxpo.Term("preference", dpo)]

        def evaluate(state, tasks, ctx):
            return methods.previews(tasks, ctx), methods.held_out_pairs(terms, tasks, ctx)

        return methods.offline(methods.paired, methods.minimize(*terms, paired=True), evaluate, jaxpo.data.pair_rows())

    options = {"steps": 1, "eval_data": held_pairs}
    own, built_in = (helpers.train(m, pairs_file, tmp_path / str(n), **options) for n, m in enumerate((recipe, "dpo")))
    assert own.curve("eval/loss") == pytest.approx(built_in.curve("eval/loss"), abs=1e-3)
    assert own.curve("eval/preference/drop")[0] == own.curve("eval/preference/drop_stderr")[0] == 0
