"""`jaxpo data`, and through it the conventions of rows."""

import re

import pytest

from jaxpo.cli import main
from tests import helpers


def shown(capsys, file, *flags, status=0):
    assert main(["data", str(file), *flags]) == status
    text = capsys.readouterr().out
    return "\n".join(re.findall(r"^  \| (.*)$", text, re.MULTILINE)), text


def turn(speaker, value):
    return {"from": speaker, "value": value}


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "1+1=", "completion": 2}, [], "1+1=⟦2<|end|>⟧"),
        ({"Q 1": "a", "completion": "\x1b[2J"}, ["--columns", "prompt=Q 1"], "a⟦\\x1b[2J<|end|>⟧"),
        ({"prompt": "a", "completion": "b"}, ["--chat", "--max-new-tokens", "4"], "<|user|>a<|end|><|assistant|>"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, [], "Add.\n\n1 2\n\n⟦3<|end|>⟧"),
        ({"instruction": "a", "input": "", "output": "b"}, ["--chat"], "<|user|>a<|end|><|assistant|>⟦b<|end|>⟧"),
        (
            {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]},
            [],
            "<|system|>s<|end|><|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>⟦d<|end|>⟧",
        ),
        (
            {"instruction": "a", "instances": [{"input": "", "output": "b"}, {"input": "c", "output": "d"}]},
            [],
            "a\n\n⟦b<|end|>⟧\na\n\nc\n\n⟦d<|end|>⟧",
        ),
        (
            {"conversations": [turn("human", "a"), turn("gpt", "b"), turn("human", "c"), turn("gpt", "d")]},
            [],
            "<|user|>a<|end|><|assistant|>⟦b<|end|>⟧<|user|>c<|end|><|assistant|>⟦d<|end|>⟧",
        ),
        (
            {"conversations": [turn("human", "a")], "chosen": turn("gpt", "b"), "rejected": turn("gpt", "c")},
            [],
            "chosen: <|user|>a<|end|><|assistant|>⟦b<|end|>⟧\nrejected: <|user|>a<|end|><|assistant|>⟦c<|end|>⟧",
        ),
        ({"chosen": "Q: yes", "rejected": "Q: no"}, [], "chosen: Q:⟦ yes<|end|>⟧\nrejected: Q:⟦ no<|end|>⟧"),
    ],
)
def test_a_row_is_shown_with_its_trained_tokens_marked(tmp_path, capsys, no_loading, row, flags, expected):
    assert shown(capsys, helpers.write_rows(tmp_path / "rows.jsonl", [row]), *flags)[0] == expected


def test_lengths_and_rows_that_would_be_left_out_are_listed(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("prompt,completion\na,b\na,b\nabcdefgh,ijk\nd,\n")
    _, text = shown(capsys, tmp_path / "rows.csv", "--max-length", "10", status=1)
    assert re.search(r" 3 +2  #{40}\n", text) and re.search(r" 12 +1  #{20}\n", text)
    assert re.search(r"1 row over the limit of 10 tokens.*\n.*rows.csv, line 4: 12 tokens", text)
    assert re.search(r"1 row that would stop a run:\n.*line 5: column 'completion' is empty", text)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("gsm8k/test.jsonl", {"columns": "prompt=question,completion=answer"}),
        ("mbpp/mbpp.jsonl", {"columns": "prompt=text,completion=code"}),
        ("self_instruct/seed_tasks.jsonl", {}),
    ],
)
def test_published_files_train_with_flags_alone(tmp_path, file, flags):
    options = {"chat": True, "max_length": 256, "overlong": "drop", "steps": 1}
    assert helpers.train("sft", helpers.public_data(file), tmp_path, **flags | options).curve("grad_norm")[1] > 0


@pytest.mark.integration
def test_a_spreadsheets_export_gives_the_same_run_as_clean_rows(tmp_path):
    rows = [{"prompt": "é?", "completion": 7, "label": True}, {"prompt": "a;b", "completion": "NA", "label": False}]
    export = 'Labels;;\r\n;;\r\nPrompt;Completion ;LABEL\r\né?;7;TRUE\r\n"a;b";NA;FALSE\r\n;;\r\n'
    (tmp_path / "export.xls").write_bytes(export.encode("utf-16"))
    clean = helpers.train("kto", helpers.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "clean", steps=2)
    helpers.assert_same_run(helpers.train("kto", tmp_path / "export.xls", tmp_path / "saved", steps=2), clean)
