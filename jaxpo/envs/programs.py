"""Write a Python function that passes its tests, in MBPP's or HumanEval's row format."""

import ast
import marshal
import os
import re
import statistics
import warnings
from typing import NamedTuple

from jaxpo.codec import stored_by_name
from jaxpo.data import rows
from jaxpo.data.sources import Row
from jaxpo.envs.sandbox import Limits, grade, require_working
from jaxpo.errors import InputError, require, require_at_least
from jaxpo.rollout.environment import Environment, Feedback

_BLOCK = re.compile(r"```[\w+]*[ \t]*\r?\n(.*?)(?:```|\Z)", re.DOTALL)
_MOST_THREADS = 16


@stored_by_name
class Check(NamedTuple):
    """Checks run in order after the program. Those that hold an assert are its tests, and the others set them up."""

    source: str
    code: bytes  # marshalled
    is_test: bool


@stored_by_name
class Exercise(NamedTuple):
    checks: tuple[Check, ...]
    opening: str  # HumanEval's, which an answer may continue
    solution: str | None
    passed: float = 0.0


def code(*, turns: int = 3, seconds: float = 5.0, megabytes: int = 1024, sandbox: bool = True) -> Environment:
    """Each turn earns the change in the share of tests passed, and is told of the first that failed.

    Args:
        seconds: The time limit of each test.
        sandbox: Without it, the model's programs run with your rights.
    """
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    require_at_least(64, **{"env.megabytes": megabytes})
    require_working(limits := Limits(seconds, megabytes, sandbox))

    def step(exercise: Exercise, action: str) -> tuple[Exercise, Feedback]:
        program = max(_BLOCK.findall(action), key=len, default=action)
        loading, *problems = grade(exercise.opening + program, [check.code for check in exercise.checks], limits)
        results = list(zip(exercise.checks, problems, strict=True))
        passed = statistics.fmean(not problem for check, problem in results if check.is_test)
        failures = [f"{check.source:.300}\n{problem}" for check, problem in results if problem]
        if loading:
            text = f"The program failed to load: {loading}\nFix it."
        else:
            text = "All tests pass." if passed == 1 else f"This test failed:\n{failures[0]}\nFix the program."
        return exercise._replace(passed=passed), Feedback(text, passed - exercise.passed, passed == 1, not loading)

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    # Every program ends by its own limits, so a step needs next to none.
    return Environment(_reset, step, turns, _reference, threads=threads, seconds=3600.0)


def _reset(row: Row) -> tuple[Exercise, str]:
    exercise, prompt = _human_eval(row) if "entry_point" in row and "test_list" not in row else _mbpp(row)
    require(any(check.is_test for check in exercise.checks), "the row's tests hold no assert.")
    return exercise, prompt


def _mbpp(row: Row) -> tuple[Exercise, str]:
    tests, task = (
        rows.column(row, "test_list", "the code environment"),
        _text(row, "text" if "text" in row else "prompt"),
    )
    set_up = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
    are_texts = isinstance(tests, list) and all(isinstance(test, str) for test in (*tests, *set_up))
    require(are_texts, "column 'test_list' must be a list of Python statements.")
    shown = "\n".join(tests)
    prompt = f"{task}\nIt must pass these tests:\n{shown}\nAnswer with one block of Python."
    return Exercise(tuple(map(_check, (*filter(None, set_up), *tests))), "", row.get("code")), prompt


def _human_eval(row: Row) -> tuple[Exercise, str]:
    """Each statement of `check` is a check of its own, so that a program can pass a share of them."""
    opening, name, module = _text(row, "prompt"), _text(row, "entry_point"), _parsed(_text(row, "test"))
    check = next((node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        raise InputError("column 'test' must define check(candidate).")
    others = [ast.unparse(node) for node in module.body if node is not check]
    checks = (*others, f"{check.args.args[0].arg} = {name}", *map(ast.unparse, check.body))
    prompt = f"Complete this function. Answer with one block of Python.\n```python\n{opening}```"
    return Exercise(tuple(map(_check, checks)), opening.rstrip() + "\n", row.get("canonical_solution")), prompt


def _reference(exercise: Exercise) -> str:
    require(exercise.solution, "the row has no reference solution, in 'code' or 'canonical_solution'.")
    return f"```python\n{exercise.opening}{exercise.solution}\n```"


def _text(row: Row, name: str) -> str:
    value = rows.column(row, name, "the code environment")
    require(isinstance(value, str), f"column {name!r} must be text.")
    return str(value)


def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # data sets hold old escapes such as "\d"
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"a test is not valid Python: {error}: {source[:60]!r}.") from error


class _ReportingEquality(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        match node.test:
            case ast.Compare(left, [ast.Eq()], [right]):
                return ast.Expr(ast.Call(ast.Name("__same__", ast.Load()), [left, right], []))
        return node


def _check(source: str) -> Check:
    module = _parsed(source)
    is_test = any(isinstance(node, ast.Assert) for node in ast.walk(module))
    compiled = compile(ast.fix_missing_locations(_ReportingEquality().visit(module)), "<test>", "exec", optimize=0)
    return Check(source, marshal.dumps(compiled), is_test)
