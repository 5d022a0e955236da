"""Read the number that a text gives as its result."""

import re
from fractions import Fraction

# A minus sign counts only where it cannot be a subtraction or a hyphen; commas count only between thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}])[-\u2212\u2013](?:\\?\$)?)?"
    r"(?:\\[dt]?frac\s*(?P<above>\{-?\d+\}|\d)\s*(?P<below>\{[1-9]\d*\}|[1-9])"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\w))?(?:/(?P<divisor>[1-9]\d*)(?!\.?\d))?)",
    re.ASCII,
)
_LONGEST = 1000  # Python refuses to convert much longer digit strings
THOUSANDS = re.compile(r"(?<=\d)(?:,\\!\s?|\{,\}|\\,)(?=\d{3})")
_MOST_BOXES = 32
_BRACE = re.compile(r"\\.|[{}]")
_LEAD_IN = re.compile(r"\banswer(?: is:?|:)", re.IGNORECASE)
_UNIT = re.compile(r"\\(?:text\w*|math[a-z]{2}|mbox)\s*\{[^{}\d]*\}(?:\^\{?\d\}?)?")
_FONT = re.compile(r"\\(?:math[a-z]{2}|boldsymbol)\s*\{([^{}]*)\}|\A\{([^{}]*)\}\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# Around a number that is only a part of an expression, as the 2 of \sqrt{2}, 3^2, 2\pi or 1\frac{1}{2}.
_PART_AFTER = re.compile(r"(?:[\^/\u221a]|[^\W_]_|\\sqrt(?:\[\d\])?|sqrt|frac)\s*[{(]?\s*\Z|\}\s*\{\s*\Z")
_PART_BEFORE = re.compile(r"\s*(?:\^(?!\s*\{?\\circ)|\\(?:pi|sqrt)|[\u03c0\u221a\u00b2\u00b3]|\}\s*\{|/\s*[\\(\d])")
_WHOLE_PART = re.compile(r"\d ?\Z")
# What may stand beside a reference's number: money, percent, degrees, markup, and the name of an unknown.
_TRIMMINGS = re.compile(
    r"\A\W*[a-zA-Z]\s*=|\^\s*\{?\\circ\}?|\\(?:text|textbf|mathrm|mbox)\s*\{(?P<words>[^{}]*)\}(?:\^\d)?"
    r"|\\[$%!,; ()\[\]]|\\(?:displaystyle|q?quad)|\u00b0[CF]?|[$%*~\u00a2-\u00a5\u20a0-\u20bf]"
)
_WORDS = re.compile(r"(?:[\s.,:'/]|[^\W\d_]{2,}+|(?<= )(?:a|m|g|s|h|L)\b)*+")
_ATTACHED = re.compile(r"/|(?!(?:st|nd|rd|th|[kcm]m|[km]g|ml|mph)\b)[A-Za-z]")  # as in 4ab
_CHANGES_THE_VALUE = re.compile(
    r"(?i)\b(?:hundred|thousand|[mb]illion|trillion|dozen|pi|sqrt|root|squared|cubed|minus|negative|not|than|least|most"
    r"|half|log|ln|sin|cos|tan|[ap]m|xy)\b"
)


def boxes(text: str) -> list[str]:
    r"""What each `\boxed{...}` that is not empty holds."""
    found = []
    for start in [box.end() for box in _BOX.finditer(text)][-_MOST_BOXES:]:
        depth = 1
        for brace in _BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(text[start : brace.start()].strip())
                break
    return list(filter(None, found))


def marked_result(text: str) -> str:
    """What follows GSM8K's `####`, or stands in boxes, or follows "the answer is", or else all of the text."""
    result = text.rpartition("####")[2]
    return THOUSANDS.sub("", ", ".join(dict.fromkeys(boxes(result))) or _LEAD_IN.split(result)[-1]).strip()


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most words and units around it."""
    text = _TRIMMINGS.sub(lambda found: f" {found['words']}" if found["words"] else "", THOUSANDS.sub("", text))
    found = _NUMBER.search(text)
    if found is None or _CHANGES_THE_VALUE.search(text):
        return None
    before, after = text[: found.start()], text[found.end() :]
    is_alone = (
        _WORDS.fullmatch(before) and _WORDS.fullmatch(after) and not (before[-1:].isalpha() or _ATTACHED.match(after))
    )
    return _value(found) if is_alone else None


def last_number(text: str) -> Fraction | None:
    """That of the last box, or else the text's last, unless that is a part of an expression."""
    if inside := boxes(text):
        bare = _FONT.sub(r"\1\2", _UNIT.sub("", inside[-1]).strip())
        return only_number(re.split(r"(?<![<>!])=", bare)[-1])
    text = THOUSANDS.sub("", text)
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
