"""Write a Python function that passes its tests, in MBPP's or HumanEval's row format."""

import ast
import builtins
import functools
import marshal
import os
import re
import warnings
from collections.abc import Collection, Sequence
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
    """Checks run in order after the program. Those that reach an assert are its tests, and the others set them up."""

    source: str
    code: bytes  # marshalled
    is_test: bool
    is_shown: bool = False  # the prompt gives it away, so passing it earns nothing


@stored_by_name
class Exercise(NamedTuple):
    checks: tuple[Check, ...]
    opening: str  # HumanEval's, which an answer may continue
    solution: str | None
    passed: float = 0.0


def code(*, turns: int = 3, seconds: float = 5.0, megabytes: int = 1024, sandbox: bool = True) -> Environment:
    """Each turn earns the change in the share of hidden tests passed. It is told only of a shown test that failed.

    Args:
        seconds: The time limit of each test.
        sandbox: Without it, the model's programs run with your rights.
    """
    require(seconds > 0, f"--env.seconds must be positive, not {seconds}.")
    require_at_least(64, **{"env.megabytes": megabytes})
    require_working(limits := Limits(seconds, megabytes, sandbox))

    @functools.lru_cache(maxsize=4096)
    def graded(checks: tuple[Check, ...], opening: str) -> list[int]:
        """The tests that the prompt does not give away, and that a program which does nothing fails."""
        problems = grade(_idle_program(checks, opening), [check.code for check in checks], limits)[1:]
        tests = [number for number, check in enumerate(checks) if check.is_test]
        telling = [number for number in tests if problems[number]]
        require(telling, "a function that does nothing passes all of this row's tests")
        return [number for number in telling if not checks[number].is_shown] or telling

    def step(exercise: Exercise, action: str) -> tuple[Exercise, Feedback]:
        program, checks = max(_BLOCK.findall(action), key=len, default=action), exercise.checks
        loading, *problems = grade(exercise.opening + program, [check.code for check in checks], limits)
        # Passing any other test earns nothing, but failing it counts against the program.
        earned = sum(not problems[number] for number in graded(checks, exercise.opening))
        failed = [(check, problem) for check, problem in zip(checks, problems, strict=True) if problem]
        passed = earned / (earned + max(sum(check.is_test for check, _ in failed), bool(failed)))
        if loading:
            text = f"The program failed to load: {loading}\nFix it."
        elif passed < 1:
            text = _told(failed)
        else:
            text = "All tests pass."
        return exercise._replace(passed=passed), Feedback(text, passed - exercise.passed, passed == 1, not loading)

    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    # Every program ends by its own limits, so a step needs next to none.
    return Environment(_reset, step, turns, _reference, threads=threads, seconds=3600.0)


def _told(failed: Sequence[tuple[Check, str]]) -> str:
    """Of a hidden test, only the kind of error, since its message may hold the test's input or result."""
    for check, problem in failed:
        if check.is_shown:
            return f"This test failed:\n{check.source:.300}\n{problem}\nFix the program."
    kind = failed[0][1].partition(":")[0]
    reason = ""
    if hasattr(builtins, kind):
        reason = f" ({kind})"
    elif "out of time" in kind:
        reason = " (it ran out of time)"
    return f"A hidden test failed{reason}.\nFix the program."


def _idle_program(checks: Sequence[Check], opening: str) -> str:
    if opening:
        return opening + "    pass\n"
    calls = (node.func for check in checks for node in ast.walk(_parsed(check.source)) if isinstance(node, ast.Call))
    names = {call.id for call in calls if isinstance(call, ast.Name)} - vars(builtins).keys()
    return "".join(f"def {name}(*given, **named): pass\n" for name in sorted(names))


def _asked(test: str) -> str:
    """The first call in a test, without what it should give."""
    calls = (node for node in ast.walk(_parsed(test)) if isinstance(node, ast.Call))
    own = (call for call in calls if isinstance(call.func, ast.Name) and not hasattr(builtins, call.func.id))
    first = next(own, None) or next((n for n in ast.walk(_parsed(test)) if isinstance(n, ast.Call)), None)
    return "" if first is None else ast.unparse(first)


def _squeezed(text: str) -> str:
    return "".join(text.replace('"', "'").split())


def _reset(row: Row) -> tuple[Exercise, str]:
    exercise, prompt = _human_eval(row) if "entry_point" in row and "test_list" not in row else _mbpp(row)
    require(any(check.is_test for check in exercise.checks), "the row's tests hold no assert.")
    return exercise, prompt


def _mbpp(row: Row) -> tuple[Exercise, str]:
    tests = rows.column(row, "test_list", "the code environment")
    task = _text(row, "text" if "text" in row else "prompt")
    set_up = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
    are_texts = isinstance(tests, list) and all(isinstance(test, str) for test in (*tests, *set_up))
    require(are_texts, "column 'test_list' must be a list of Python statements.")
    asked = list(map(_asked, tests))
    # The first test tells the function's name and form. If it would give all away, only its call is shown.
    expected = [ast.unparse(_parsed(test)).replace(call, "") for test, call in zip(tests, asked, strict=True)]
    shows = len(set(map(_squeezed, expected))) > 1
    if shows:
        example = f"It must pass this test, and others:\n{tests[0]}"
    else:
        example = f"It is called as in {''.join(asked[:1])}."
    checks = [_check(source, True) for source in filter(None, set_up)]
    checks += [_check(test, shows and call == asked[0]) for test, call in zip(tests, asked, strict=True)]
    return Exercise(tuple(checks), "", row.get("code")), f"{task}\n{example}\nAnswer with one block of Python."


def _human_eval(row: Row) -> tuple[Exercise, str]:
    """Each statement of `check` is a check of its own, so that a program can pass a share of them."""
    opening, name, module = _text(row, "prompt"), _text(row, "entry_point"), _parsed(_text(row, "test"))
    check = next((node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        raise InputError("column 'test' must define check(candidate).")
    others = [ast.unparse(node) for node in module.body if node is not check]
    checks = (*others, f"{check.args.args[0].arg} = {name}", *map(ast.unparse, check.body))
    prompt = f"Complete this function. Answer with one block of Python.\n```python\n{opening}```"
    examples = _squeezed(re.sub(r"(?m)^\s*def .*", "", opening))
    helpers = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node is not check)
    asserting = {helper.name for helper in helpers if any(map(_can_fail, ast.walk(helper)))}

    def is_example(source: str) -> bool:
        call = _squeezed(_asked(source).replace(f"{check.args.args[0].arg}(", f"{name}(", 1))
        return source.startswith("assert ") and call.startswith(f"{name}(") and call in examples

    marked = (_check(source, is_example(source), asserting) for source in checks)
    return Exercise(tuple(marked), opening.rstrip() + "\n", row.get("canonical_solution")), prompt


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


def _can_fail(node: ast.AST) -> bool:
    """HumanEval pads many of its checks with `assert True`."""
    return isinstance(node, ast.Assert) and not (isinstance(node.test, ast.Constant) and node.test.value)


def _check(source: str, is_shown: bool, asserting: Collection[str] = ()) -> Check:
    module = _parsed(source)
    run = [node for one in module.body if not isinstance(one, ast.FunctionDef | ast.ClassDef) for node in ast.walk(one)]
    is_test = any(_can_fail(node) or (isinstance(node, ast.Name) and node.id in asserting) for node in run)
    compiled = compile(ast.fix_missing_locations(_ReportingEquality().visit(module)), "<test>", "exec", optimize=0)
    return Check(source, marshal.dumps(compiled), is_test, is_shown)
