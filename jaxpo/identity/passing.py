"""What differs from process to process without changing a result: times, scratch folders, job ids and keys."""

import datetime
import os
import re
import time

# A number or a text that such a call gives goes by the statement that sets it.
CALL = re.compile(
    r"\b(?:time|time_ns|monotonic|perf_counter|now|utcnow|today|strftime|getpid|uuid\d|gethostname|cwd)\("
)
_VARIABLE = re.compile(r"_KEY$|_TOKEN$|SECRET|PASSWORD|JOB_?ID$|^HOSTNAME$")
_FOUND = re.compile(
    r"(?<![\d.])(?P<seconds>\d{10})(?:\.\d+|\d{3}|\d{9})?(?!\d)"
    r"|(?P<day>20\d\d\D?\d\d\D?\d\d)\D?\d\d\D?\d\d(?:\D?\d\d(?:\.\d+)?)?"
    r"|/tmp\w{8}\b"
)
_EARLIEST = time.time() - 3600  # that this process can have started


def masked(text: str) -> str:
    today = datetime.date.today()
    days = {f"{today + datetime.timedelta(shift):%Y%m%d}" for shift in (-1, 0, 1)}

    def unless_constant(found: re.Match[str]) -> str:
        if found["seconds"] and not _EARLIEST < int(found["seconds"]) <= time.time():
            return found[0]
        return found[0] if found["day"] and re.sub(r"\D", "", found["day"]) not in days else "..."

    for name, value in os.environ.items():
        if len(value) >= 4 and _VARIABLE.search(name):
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", "...", text)
    return _FOUND.sub(unless_constant, text)
