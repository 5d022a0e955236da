"""The rule language of patches: its syntax, its types and its limits. `hooks` interprets what is parsed here."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, NoReturn

from jaxpo import InputError
from jaxpo.errors import did_you_mean

MOST_CHARACTERS, MOST_RULES, MOST_TESTS, DEEPEST = 8000, 32, 64, 8
LONGEST_STRING, MOST_HOLES = 500, 8

EFFECTS = {
    "start": ("hint", "set"),
    "decide": ("hint",),
    "action": ("block", "rewrite", "force"),
    "feedback": ("hint", "set", "force"),
}
ANY = "_"
_TEXTS, _FACTS = ("prompt", "observation", "action"), ("turn", "invalid", "repeated")
_RESERVED = (*_TEXTS, *_FACTS, "if", "and", "or", "not", "has", "is", "to", ANY)
_TOKEN = re.compile(r'\s*+(?:#.*|("(?:[^"\\]|\\.)*+"|[A-Za-z_][A-Za-z_0-9]*+|[0-9]++|\S))')
_PIECE = re.compile(r"\\(.)|\{([A-Za-z_][A-Za-z_0-9]*+)\}|(.)")
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "\\": "\\", "{": "{"}

GRAMMAR = """Write one rule on each line, as HOOK: EFFECT or as HOOK if CONDITION: EFFECT.
start, once: hint "text", or set NAME to "text"
decide, before the agent acts: hint "text"
action, before its action runs: block "why", rewrite "old" to "new", or force "action"
feedback, after it has run: hint "text", set NAME to "text", or force "next action"
Conditions: prompt, observation, action or NAME, then has "text" or is "text"; turn > 2; invalid; repeated.
Join them with and, or, not. In a condition, {x} captures a word or a number, which the effect may use as {x}.
Example: action if observation has "use {tool}" and invalid: rewrite "open" to "{tool}\""""


class Hole(NamedTuple):
    name: str


Template = tuple[str | Hole, ...]


class Condition(NamedTuple):
    """`and`, `or` and `not` have `parts`; `has` and `is`, a `subject` and a `pattern`; a comparison, a `turn`."""

    operator: str
    parts: tuple["Condition", ...] = ()
    subject: str = ""
    pattern: Template = ()
    turn: int = 0


class Rule(NamedTuple):
    hook: str
    condition: Condition
    effect: str
    text: Template
    old: Template = ()  # what `rewrite` looks for
    name: str = ""  # what `set` sets


Patch = tuple[Rule, ...]
ALWAYS, NEVER = Condition("and"), Condition("or")


class PatchError(InputError):
    """Its message starts with the line and the column."""


def parse(text: str, first_line: int = 1, beside: Patch = ()) -> Patch:
    """It may read what the rules `beside` it set. Each limit bounds the time that a patch can add to a turn."""
    if len(text) > MOST_CHARACTERS:
        *whole, last = text[:MOST_CHARACTERS].split("\n")
        _refuse(first_line + len(whole), len(last), f"a patch has at most {MOST_CHARACTERS:,} characters.")
    lines = [line for number, words in enumerate(text.split("\n"), first_line) if (line := _Line(number, words)).word]
    if len(lines) > MOST_RULES:
        lines[MOST_RULES].refuse(f"a patch has at most {MOST_RULES} rules.")
    scratch = {name for line in lines for name in line.names_set()} | {rule.name for rule in beside if rule.name}
    tests = itertools.count(1)
    return tuple(line.rule(scratch, tests) for line in lines)


@functools.lru_cache(maxsize=4096)
def parsed(text: str) -> Patch | None:
    """None if the text is no patch."""
    try:
        return parse(text)
    except PatchError:
        return None


def quoted(parts: Iterable[str | Hole]) -> str:
    """The string that reads back as these texts and holes."""
    escapes = str.maketrans({character: f"\\{letter}" for letter, character in _ESCAPES.items()})
    return '"' + "".join(f"{{{p.name}}}" if isinstance(p, Hole) else p.translate(escapes) for p in parts) + '"'


def _refuse(line: int, offset: int, problem: str) -> NoReturn:
    raise PatchError(f"line {line}, column {offset + 1}: {problem}")


def _names(template: Template) -> set[str]:
    return {part.name for part in template if isinstance(part, Hole)} - {ANY}


def _captured(condition: Condition) -> set[str]:
    """The names that have a value whenever the condition holds."""
    inner = [_captured(part) for part in condition.parts]
    if condition.operator == "or":
        return set.intersection(*inner)
    return set() if condition.operator == "not" else _names(condition.pattern).union(*inner)


class _Line:
    def __init__(self, number: int, text: str) -> None:
        text = text.rstrip()
        self._tokens = [(match[1], match.start(1)) for match in _TOKEN.finditer(text) if match[1]] + [("", len(text))]
        self._number, self._at = number, 0

    @property
    def word(self) -> str:
        """The next token, which is empty at the end."""
        return self._tokens[self._at][0]

    def refuse(self, problem: str, within: int = 0) -> NoReturn:
        _refuse(self._number, self._tokens[self._at][1] + within, problem)

    def names_set(self) -> list[str]:
        words = [word for word, _ in self._tokens]
        return [name for *before, name in zip(words, words[1:], words[2:], strict=False) if before == [":", "set"]]

    def rule(self, scratch: set[str], tests: Iterator[int]) -> Rule:
        self._hook, self._scratch, self._tests = self._one_of(EFFECTS, "a hook"), scratch, tests
        condition = self._joined("or", 0) if self._skip("if") else ALWAYS
        self._one_of([":"])
        effect, name, old = self._one_of(EFFECTS[self._hook], f"an effect of {self._hook}"), "", Template()
        if effect == "set":
            if not (self.word.isascii() and self.word.isidentifier()) or self.word in _RESERVED:
                self.refuse(f"expected a name of your own, not {self._shown()}.")
            if self.word in _captured(condition):
                self.refuse(f"{{{self.word}}} stands for what is stored, so it captures nothing. Use two names.")
            name = self._one_of([self.word])
        elif effect == "rewrite":
            old = self._string()
        if effect in ("set", "rewrite"):
            self._one_of(["to"])
        text = self._string(scratch | _captured(condition) | _names(old))
        if self.word:
            self.refuse(f"expected the end of the line, not {self._shown()}.")
        return Rule(self._hook, condition, effect, text, old, name)

    def _joined(self, operator: str, depth: int) -> Condition:
        parts = list[Condition]()
        while not parts or self._skip(operator):
            parts.append(self._joined("and", depth) if operator == "or" else self._nested(depth))
        return Condition(operator, tuple(parts)) if parts[1:] else parts[0]

    def _nested(self, depth: int) -> Condition:
        if self.word in ("not", "(") and depth == DEEPEST:
            self.refuse(f"a condition nests at most {DEEPEST} deep.")
        if self._skip("not"):
            return Condition("not", (self._nested(depth + 1),))
        if not self._skip("("):
            return self._test()
        inner = self._joined("or", depth + 1)
        self._one_of([")"])
        return inner

    def _test(self) -> Condition:
        if next(self._tests) > MOST_TESTS:
            self.refuse(f"a patch has at most {MOST_TESTS} tests.")
        if self._hook == "start" and self.word in ("action", *_FACTS):
            self.refuse(f"nothing has happened at the start, so it has no {self.word}.")
        subject = self._one_of([*_TEXTS, *_FACTS, *sorted(self._scratch)], "a test")
        if subject not in _FACTS:
            return Condition(self._one_of(["has", "is"]), subject=subject, pattern=self._string())
        if subject != "turn":
            return Condition(subject)
        operator = self._one_of(["<", ">", "="])
        if not re.fullmatch("[0-9]{1,6}", self.word):
            self.refuse(f"expected a whole number of up to 6 digits, not {self._shown()}.")
        return Condition(operator, turn=int(self._one_of([self.word])))

    def _string(self, known: Collection[str] | None = None) -> Template:
        """A pattern, or with `known`, text whose holes all have values."""
        if self.word == '"' or not self.word.startswith('"'):
            self.refuse("this string never ends." if self.word == '"' else f"expected a string, not {self._shown()}.")
        if len(self.word) - 2 > LONGEST_STRING:
            self.refuse(f"a string has at most {LONGEST_STRING} characters.")
        parts = list[str | Hole]()
        for piece in _PIECE.finditer(self.word, 1, len(self.word) - 1):
            escape, name, character = piece.groups()
            if character == "{" or escape not in (None, *_ESCAPES):
                self.refuse(r"write a hole as {name}, and an escape as one of \n \t \" \\ \{.", piece.start())
            if name and known is not None and name not in known:
                self.refuse(f"nothing here is sure to give {{{name}}} a value.", piece.start())
            if name and sum(isinstance(part, Hole) for part in parts) == MOST_HOLES:
                self.refuse(f"a string has at most {MOST_HOLES} holes.", piece.start())
            if name:
                parts.append(Hole(name))
            else:
                so_far = str(parts.pop()) if parts and isinstance(parts[-1], str) else ""
                parts.append(so_far + (character or _ESCAPES[escape]))
        self._at += 1
        return tuple(parts)

    def _skip(self, word: str) -> bool:
        self._at += (is_next := self.word == word)
        return is_next

    def _one_of(self, words: Collection[str], what: str = "") -> str:
        if (word := self.word) not in words or not word:
            wanted = f"{what} ({', '.join(words)})" if what else " or ".join(map(repr, words))
            self.refuse(f"expected {wanted}, not {self._shown()}.{did_you_mean(word[:40], words)}")
        self._at += 1
        return word

    def _shown(self) -> str:
        return repr(self.word[:40]) if self.word else "the end of the line"
