"""Read the number that a text gives as its result."""

import re
from fractions import Fraction

# A minus sign counts only where it cannot be a subtraction or a hyphen; commas count only between thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}])[-\u2212](?:\\?\$)?)?"
    r"(?:\\[dt]?frac\s*(?P<above>\{-?\d+\}|\d)\s*(?P<below>\{[1-9]\d*\}|[1-9])"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\w))?(?:/(?P<divisor>[1-9]\d*)(?!\.?\d))?)",
    re.ASCII,
)
_LONGEST = 1000  # Python refuses to convert much longer digit strings
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\!\s?|\{,\}|\\,)(?=\d{3})")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# Around a number that is only a part of an expression, as the 2 of \sqrt{2}, 3^2, 2\pi or 1\frac{1}{2}.
_PART_AFTER = re.compile(r"(?:[\^_/\u221a]|\\sqrt(?:\[\d\])?|sqrt|frac)\s*[{(]?\s*\Z|\}\s*\{\s*\Z")
_PART_BEFORE = re.compile(r"\s*(?:\^(?!\s*\{?\\circ)|\\(?:pi|sqrt)|[\u03c0\u221a\u00b2\u00b3]|\}\s*\{|/\s*[\\(\d])")
_WHOLE_PART = re.compile(r"\d ?\Z")
# What may stand beside a reference's number: money, percent, degrees, markup, and the name of an unknown.
_TRIMMINGS = re.compile(
    r"\A\W*[a-zA-Z]\s*=|\^\s*\{?\\circ\}?|\\(?:text|textbf|mathrm|mbox)\s*\{(?P<words>[^{}]*)\}(?:\^\d)?"
    r"|\\[$%!,; ()\[\]]|[$%\u20ac\u00a3\u00b0*]"
)
_WORDS = re.compile(r"(?:[\s.,:'/]|[^\W\d_]{2,}+|(?<= )(?:a|m|g|s|h|L)\b)*+")
_CHANGES_THE_VALUE = re.compile(
    r"(?i)\b(?:hundred|thousand|[mb]illion|trillion|dozen|pi|sqrt|root|squared|cubed|minus|negative|not|than|least|most"
    r"|half|log|ln|sin|cos|tan|[ap]m|xy)\b"
)


def boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds."""
    starts = [found.end() for found in _BOX.finditer(text)]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[starts[-1] :]) if starts else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[starts[-1] : starts[-1] + brace.start()]
    return None


def marked_result(text: str) -> str:
    """What follows GSM8K's `####`, or stands in a box, or else all of the text."""
    result = text.rpartition("####")[2]
    return (boxed(result) or result).strip()


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most words and units around it."""
    text = _TRIMMINGS.sub(lambda found: f" {found['words']}" if found["words"] else "", _THOUSANDS.sub("", text))
    found = _NUMBER.search(text)
    if found is None or _CHANGES_THE_VALUE.search(text):
        return None
    before, after = text[: found.start()], text[found.end() :]
    is_alone = _WORDS.fullmatch(before) and _WORDS.fullmatch(after) and not before[-1:].isalpha() and after[:1] != "/"
    return _value(found) if is_alone else None


def last_number(text: str) -> Fraction | None:
    """That of the last box, or else the text's last, unless that is a part of an expression."""
    if (inside := boxed(text)) is not None:
        return only_number(inside.rpartition("=")[2])
    text = _THOUSANDS.sub("", text)
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    last = numbers[-1]
    before = text[max(last.start() - 12, 0) : last.start()]
    is_mixed = (last["below"] or last["divisor"]) and _WHOLE_PART.search(before)
    is_part = _PART_AFTER.search(before) or _PART_BEFORE.match(text, last.end())
    return None if is_mixed or is_part else _value(last)


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _LONGEST:
        return None
    if found["above"]:
        value = Fraction(int(found["above"].strip("{}")), int(found["below"].strip("{}")))
    else:
        value = Fraction(found["digits"].replace(",", "") + (found["exponent"] or "")) / int(found["divisor"] or 1)
    return -value if found["minus"] else value
