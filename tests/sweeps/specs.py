"""Small sweeps, in the shapes that the other tests compile."""

import json
import time

from tests import helpers

ARGS = {
    **{"model": "tiny", "dtype": "float32", "mesh": "data=1", "batch_size": 2, "steps": 2},
    **{"data": "rows.jsonl", "eval_data": "held.jsonl", "test_data": "test.jsonl"},
    **{"reward": "my.py:high", "group_size": 4, "max_new_tokens": 8},
}


def spec(args=None, **keys):
    """None removes a key."""
    own = {key: value for key, value in (ARGS | (args or {})).items() if value is not None}
    whole = {"method": "grpo", "seeds": [0, 1], "args": own} | keys
    return {key: value for key, value in whole.items() if value is not None}


def write(path, table):
    def inline(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {inline(item)}" for key, item in value.items()) + "}"
        return json.dumps(value)

    path.write_text("".join(f"{key} = {inline(value)}\n" for key, value in table.items()))
    return str(path)


def untimed(results):
    return results.runs.drop(columns=[name for name in results.runs if helpers.is_timing(name)]).to_csv()


def wait_for(condition, process=None):
    """The limit only keeps a broken test from hanging."""
    for _ in range(30_000):
        if condition():
            return
        assert process is None or process.poll() is None, "the process ended first"
        time.sleep(0.01)
    raise TimeoutError
