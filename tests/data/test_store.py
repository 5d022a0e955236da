"""A large file behaves as a small one does, though most of its rows are compressed and few are tokenized."""

import json
import random
import tracemalloc

import pytest

from jaxpo import InputError, methods
from jaxpo.context import splits
from jaxpo.data import sources, store
from jaxpo.data.sources import Task, read_source
from jaxpo.data.tokenizers import ByteTokenizer
from tests import helpers
from tests.data.test_templates import TURNS, model_with

ROWS = [{"prompt": f"{n}+1=", "completion": "1", "answer": str(n + 1), "weight": 0.5} for n in range(300)]


@pytest.fixture(autouse=True)
def few_plain_rows(monkeypatch):
    monkeypatch.setattr(store, "UNCOMPRESSED_ROWS", 10)
    monkeypatch.setattr(splits, "ALL_TOKENIZED", 10)


def compressed(tasks):
    return store.Store.compressed((task.place, task.row) for task in tasks)


def test_compressed_rows_come_back_whole_in_any_order():
    tasks = [Task({"z": ["é\n\ud800", n / 7, None], "a": {"n": 2**70}}, f"é, line {n}", n) for n in range(200)]
    tasks[170].row["z"] += [[{}], [{"a": "}], [{"}]]  # what stands between two rows of a block
    tasks[40].row.clear()
    kept, order = compressed(tasks), random.Random(0).sample(range(-200, 200), 400)
    assert list(kept) == tasks and [kept[n] for n in order] == [tasks[n] for n in order]
    assert list(kept[150].row) == ["z", "a"] and kept[5:150:7] == tasks[5:150:7]
    assert list(kept.without([3, 77, 199])) == [task for task in tasks if task.id not in (3, 77, 199)]
    assert kept.fingerprint == store.Store(tasks).fingerprint != compressed(tasks[:-1]).fingerprint


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_rows_over_the_limit_are_dropped(tmp_path, seed):
    rng = random.Random(seed)

    def message(role):
        return {"role": role, "content": rng.choice("aé漢") * rng.choice([1, 2, rng.randint(1, 300)])}

    chats = [[message(role) for role in ["user", "assistant"] * rng.randint(1, 3)] for _ in range(300)]
    data = helpers.write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    ctx = helpers.setup(methods.sft(), data, max_length=400, overlong="drop")
    fitting = [chat for chat in chats if sum(len(one["content"].encode()) + 2 for one in chat) <= 400]
    assert [task.row["messages"] for task in ctx.data] == fitting and 50 < len(fitting) < 280


def test_rows_that_must_fit_are_not_tokenized(tmp_path, monkeypatch):
    texts, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "encode", lambda *given, **how: texts.append(given) or encode(*given, **how))
    assert len(helpers.setup(methods.sft(), helpers.write_rows(tmp_path / "rows.jsonl", ROWS)).data) == 300
    assert len(texts) < 30


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": ""}, "column 'prompt' is empty"),
        ({"prompt": "x" * 9000}, "too long"),
        ({"prompt": [{"role": "user", "content": "a", "name": "Ann"}]}, "the chat template has no place for the name"),
        ({"answer": None}, "column 'answer' must be text or a number"),
        ({"answer": "none"}, "column 'answer' is not one number"),
        ({"answer": "25 and 49"}, "column 'answer' is not one number"),
        ({"weight": 1e39}, "the loss needs a number in column 'weight'"),
    ],
)
def test_a_bad_row_far_down_is_refused_before_the_weights_load(tmp_path, no_loading, change, message):
    data = helpers.write_rows(tmp_path / "rows.jsonl", [*ROWS[:250], ROWS[0] | change, *ROWS[250:]])
    with pytest.raises(InputError, match=f"line 251: {message}"):
        helpers.train("grpo", data, tmp_path / "run", reward="final_number", loss=lambda logp, weight: logp * weight)


@pytest.mark.parametrize(
    ("template", "change", "message"),
    [
        (TURNS.replace("m.content", "m.content | trim"), {"rejected": "yes "}, "'chosen' and 'rejected' have the same"),
        (TURNS.replace("m.content", "m.content.split('STOP')[0]"), {"prompt": "a STOP b"}, "the chat template changes"),
        ("{{ raise_exception('no') if 'bad' in messages[0].content }}" + TURNS, {"prompt": "so bad"}, ".*refused"),
    ],
)
def test_what_only_the_template_shows_is_found_far_down(tmp_path, no_loading, template, change, message):
    pairs = [{"prompt": "q" * (1 + n % 40), "chosen": "yes", "rejected": "no"} for n in range(300)]
    pairs[250] |= change
    data, model = helpers.write_rows(tmp_path / "rows.jsonl", pairs), model_with(tmp_path, template)
    with pytest.raises(InputError, match=f"line 251: {message}"):
        helpers.train("dpo", data, tmp_path / "run", model=model)


def test_a_second_call_that_the_template_drops_is_found_far_down(tmp_path, no_loading):
    def row(n, calls=1):
        answer = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}] * calls}
        return {"messages": [{"role": "user", "content": "q" * (1 + n)}, answer]}

    data = helpers.write_rows(tmp_path / "rows.jsonl", [*map(row, range(250)), row(99, calls=2)])
    model = model_with(tmp_path, TURNS.replace("m.content", "m.content or m.tool_calls[0]"))
    with pytest.raises(InputError, match="line 251: the chat template has no place for the tool calls"):
        helpers.train("sft", data, tmp_path / "run", model=model)


def test_a_token_that_spans_a_prompts_end_is_found_far_down(tmp_path, no_loading, spiece):
    rows = [{"prompt": "good" + " day" * (n % 9), "completion": " to you"} for n in range(300)]
    rows[250] = {"prompt": "good day, good morn", "completion": "ing"}
    with pytest.raises(InputError, match="line 251: a token spans"):
        helpers.train("sft", helpers.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", tokenizer=spiece)


def test_a_fault_in_json_is_placed_as_the_standard_library_places_it(tmp_path):
    rows, path = [{"prompt": 'é"😀' * n, "n": [True, None, -1.5e-7]} for n in range(12)], tmp_path / "rows"
    rng = random.Random(0)
    for text in (json.dumps(rows), json.dumps(rows, indent=2), json.dumps({"data": rows}, indent=1)):
        path.write_text(text)
        assert [task.row for task in read_source(str(path))] == rows
        for at in rng.sample([at for at, character in enumerate(text) if character == ","], 10):
            path.write_text(broken := text[:at] + ";" + text[at + 1 :])
            with pytest.raises(json.JSONDecodeError) as whole:
                json.loads(broken)
            with pytest.raises(InputError, match=f"line {whole.value.lineno}: .* at column {whole.value.colno}:"):
                read_source(str(path))


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_a_file_is_never_held_whole(tmp_path, form):
    rows = [{"prompt": "x" * 4000, "n": n} for n in range(5000)]
    lines = ["prompt,n", *(f"{row['prompt']},{row['n']}" for row in rows)] if form == "csv" else map(json.dumps, rows)
    (tmp_path / "rows").write_text("\n".join(lines))
    compressed([Task({}, "")] * 11)  # imports the compressor
    tracemalloc.start()
    kept = store.Store.compressed(sources.placed_rows(str(tmp_path / "rows")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept[-1].row == rows[-1] and peak < (tmp_path / "rows").stat().st_size / 2
