"""The patch language: what it refuses and where, and what each hook does."""

import random
import re

import pytest

from jaxpo import Feedback, InputError, envs
from jaxpo.methods.papers.harness import files, hooks, language
from jaxpo.methods.papers.harness.language import Hole, PatchError, parse, quoted

ROW = {"prompt": "Put egg in box. Places: bed box tub.", "answer": "tub"}
EVERY_FEATURE = r"""
# a comment
start if prompt has "in {goal}.": set target to "{goal}"
start: hint "Say \"go\".\n"
decide if turn > 2 and not (invalid or repeated): hint "Go to {target}."
action if action is "go {x}" and target is "{x}" and turn < 3: block "Not yet."  # too early
action if observation has "See {thing}.": rewrite "take {_}" to "take {thing}"
feedback if observation is "Got." or turn = 5: force "go {target}"
"""


def play(patch, *actions, world=None, row=ROW):
    """The opening hints, and the feedback to each action."""
    world = hooks.harnessed(world or envs.household())
    state, preface = hooks.begin(parse(patch), row["prompt"], world.reset(row)[0])
    answers = []
    for action in actions:
        state, feedback = world.step(state, action)
        answers.append(feedback)
    return preface, answers


def test_a_patch_with_every_feature_rescues_an_agent():
    preface, answers = play(EVERY_FEATURE, "go box", "go tub", "take hat", "sing", "put egg")
    assert preface == 'Say "go".\n\n'
    assert answers == [
        Feedback("Not yet.", takes_turn=False),
        Feedback("See egg."),
        Feedback("Got.\nGo to box.", instead="take egg"),
        Feedback("See none.\nGo to box.", instead="go box"),
        Feedback("Ok.", 1.0, done=True),
    ]


def test_rewrites_chain_and_a_forced_action_skips_them():
    patch = (
        'action: rewrite "walk" to "run"\naction: rewrite "run {x}" to "go {x}"\nfeedback if turn = 1: force "walk on"'
    )
    assert [f.instead for f in play(patch, "walk bed", "go tub", "go tub")[1]] == ["go bed", "walk on", None]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('action has "{x} {x}"', False),
        ('action has "{k}{n} {k}{_}"', True),  # letters and digits are captured apart
        ('action is "ab12"', False),
        ('action has "b1" or invalid and repeated', True),
        ('(action has "b1" or invalid) and repeated', False),
        ('action has "AB"', False),
        ('action has "a.12"', False),
        ('observation has "Put egg"', True),  # before any other, it is the prompt
    ],
)
def test_conditions(condition, holds):
    assert (play(f'action if {condition}: force "x"', "ab12 ab7")[1][0].instead == "x") == holds


def test_only_three_blocks_are_free_so_no_patch_stalls_an_episode():
    assert [f.takes_turn for f in play('action: block "No."', *"abcde")[1]] == [False] * 3 + [True] * 2


def test_a_hint_joins_the_last_message_and_a_state_without_a_patch_passes_through():
    world, row = envs.notes(calls="json"), {"prompt": "Code?", "note": "It is 7.", "answer": 7}
    (feedback,) = play('feedback: hint "Answer now."', "read", world=world, row=row)[1]
    assert feedback.observation == [{"role": "tool", "name": "read", "content": "It is 7.\nAnswer now."}]
    assert hooks.harnessed(world).step(world.reset(row)[0], "read") == world.step(world.reset(row)[0], "read")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('acton: force "a"', "line 1, column 1: expected a hook .* Did you mean 'action'"),
        ('\n\n  decide: force "a"', r"line 3, column 11: expected an effect of decide \(hint\), not 'force'"),
        ('start if invalid: hint "a"', "column 10: nothing has happened at the start"),
        ('start: hint "a', "column 13: this string never ends"),
        ('start: hint "a {x}"', r"column 16: nothing here is sure to give \{x\} a value"),
        ('action if action has "{x}" or invalid: force "{x}"', r"column 47: .* \{x\}"),
        ('action if not action has "{x}": force "{x}"', r"column 40: .* \{x\}"),
        (r'start: hint "\q"', "column 14: write a hole as"),
        ('start: hint "{a.__class__}"', "column 14: write a hole as"),
        ('start: hint "a" + "b"', "column 17: expected the end of the line"),
        ('start if prompt has "{g}": set g to "{g}"', "column 32: .* Use two names"),
        ('start: set turn to "a"', "column 12: expected a name of your own"),
        ('start: set goal to "a"\naction if gaol is "a": force "b"', "line 2, column 11: .* Did you mean 'goal'"),
        (f'action if turn > {"9" * 5000}: force "a"', "column 18: expected a whole number"),
        ("__import__('os').system('true')", "column 1: expected a hook"),
        (f'action if {"(" * 3000}invalid{")" * 3000}: force "a"', "column 19: a condition nests at most 8 deep"),
        (f'action if {"not " * 1000}invalid: force "a"', "column 43: a condition nests"),
        (f'action if {"invalid or " * 64}invalid: force "a"', "column 715: a patch has at most 64 tests"),
        (f'start: hint "{"a" * 501}"', "column 13: a string has at most 500"),
        (f'action: rewrite "{"{_}" * 9}" to "a"', "column 42: a string has at most 8 holes"),
        ('start: hint "a"\n' * 33, "line 33, column 1: a patch has at most 32 rules"),
        ("#\n" * 5_000_000, "line 4001, column 1: a patch has at most 8,000 characters"),
    ],
    ids=range(22),
)
def test_a_refusal_gives_the_position(text, message):
    with pytest.raises(PatchError, match=message):
        parse(text)


def test_the_grammar_that_an_engineer_is_shown_ends_in_a_valid_rule():
    assert len(parse(language.GRAMMAR.rpartition("Example: ")[2])) == 1


def test_any_text_can_be_quoted():
    rng = random.Random(0)
    for _ in range(300):
        before, after = ("".join(rng.choices('ab{}"\\\n\t\r #\x00é', k=rng.randrange(1, 9))) for _ in range(2))
        (rule,) = parse(f'action: rewrite {quoted([before, Hole("x"), after])} to "{{x}}"')
        assert rule.old == (before, Hole("x"), after)


def mutated(text, rng):
    words = [*re.findall(r'"[^"]*"|\w+|\S', EVERY_FEATURE), " ", "\n", "{", "}", "\\", '"', "\x00", "٣", "\ud800", "²"]
    pieces = re.findall(r'"[^"]*"|\w+|\s+|\S', text) if rng.random() < 0.7 else list(text)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.randrange(3)] = rng.choices(words, k=rng.randrange(3))
    return "".join(pieces)


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_fuzzing_gives_a_position_or_a_patch_that_plays(count):
    rng, valid = random.Random(count), [EVERY_FEATURE]
    actions = ["go bed", "go tub", "go box", "take egg", "put egg", "", "{x}\\1(", "a" * 300]
    for _ in range(count):
        text = mutated(rng.choice(valid), rng)
        try:
            parse(text)
        except PatchError as error:
            line, column = map(int, re.match(r"line (\d+), column (\d+): ", str(error)).groups())
            assert 1 <= column <= len(text.split("\n")[line - 1]) + 1
        else:
            valid.append(text)
            assert all(isinstance(f.observation, str) for f in play(text, *rng.choices(actions, k=6))[1])
    assert count / 50 < len(valid) < count / 2


def test_a_patch_that_feeds_on_itself_stays_small():
    grow = ['start: set s to "aaaaaaaa"', *[f'feedback: set s to "{"{s}" * 8}"'] * 8]
    patch = "\n".join([*grow, *[f'action if not action has "{"{_}" * 7}{{s}}b": rewrite "a" to "{"{s}" * 8}"'] * 23])
    assert max(len(f.instead) for f in play(patch, *["a" * 100] * 3)[1]) < 20_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_has_rules_for_all_and_for_each_type(tmp_path, encoding):
    text = files.render({"pick [x]": 'start: hint "é"', "egg": 'action: force "a"\n'})
    (tmp_path / "p").write_text(text.replace("\n\n", '\nstart: hint "all"\n', 1), encoding, newline="\r\n")
    expected = {None: 'start: hint "all"', "egg": 'action: force "a"', "pick [x]": 'start: hint "é"'}
    assert files.read(tmp_path / "p") == {kind: parse(rules) for kind, rules in expected.items()}


def test_a_section_reads_what_the_rules_for_all_have_set(tmp_path):
    (tmp_path / "p").write_text('start: set goal to "box"\n[egg] # see [1]\naction: force "go {goal}"')
    assert files.read(tmp_path / "p")["egg"][0].text == ("go ", Hole("goal"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[a]\n\n[b]\nstart: hint "a"\nstart hint', r"p, line 5, column 7: expected ':'"),
        (b"[a]\n[ a ]", r"line 2, column 1: the heading \[a\] is given twice"),
        (b"# jaxpo patch, format 2\n", "Upgrade jaxpo"),
        (b"start: \x81", "not UTF-8"),
        (b" " * 2**21, "limit of 1,048,576 characters"),
        (None, "no patch file"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "p").write_bytes(content)
    with pytest.raises(InputError, match=message):
        files.read(tmp_path / "p")
