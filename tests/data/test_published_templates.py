"""Rows in each trainer's form, through the chat templates that TRL ships. transformers' rendering is the reference."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from jaxpo import InputError
from jaxpo.data import rows
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import load_tokenizer

TRL = importlib.util.find_spec("trl")
TEMPLATES = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))} if TRL else {}
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL is not installed")
every_template = pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])

WEATHER = {"name": "weather", "description": "Looks up.", "parameters": {"type": "object", "properties": {}}}
TOOLS, ARGUMENTS = [{"type": "function", "function": WEATHER}], {"city": "Zürich"}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]


ASKED, ANSWERED = say("user", "Is it wet?"), say("assistant", "It pours.")
CALLED = [ASKED, say("assistant", "", tool_calls=call(ARGUMENTS)), say("tool", "rain 9", name="weather"), ANSWERED]
PARTS = [{"type": "text", "text": "Is it "}, {"type": "text", "text": "wet?"}]
ROWS = {
    "plain": {"messages": [ASKED, ANSWERED]},
    "system": {"messages": [say("system", "Be brief."), ASKED, ANSWERED]},
    "two turns": {"messages": [ASKED, ANSWERED, say("user", "Still?"), say("assistant", "Not now.")]},
    "tools": {"messages": CALLED, "tools": TOOLS},
    "text beside a call": {"messages": [ASKED, CALLED[1] | {"content": "Let me look."}], "tools": TOOLS},
    "thoughts": {"messages": [ASKED, say("assistant", "<think>\nClouds gather.\n</think>\n\nIt pours.")]},
    "thoughts apart": {"messages": [ASKED, ANSWERED | {"reasoning_content": "Clouds gather."}]},
    "a name": {"messages": [ASKED | {"name": "Forecaster"}, ANSWERED]},
}
SAME_AS = {
    "OpenAI": (
        "tools",
        {
            "messages": [ASKED, say("assistant", None, tool_calls=call(json.dumps(ARGUMENTS))), *CALLED[2:]],
            "tools": TOOLS,
        },
    ),
    "older OpenAI": (
        "tools",
        {
            "messages": [
                ASKED,
                say("assistant", None, function_call=call(json.dumps(ARGUMENTS))[0]["function"]),
                say("function", "rain 9", name="weather"),
                ANSWERED,
            ],
            "functions": [WEATHER],
        },
    ),
    "Llama's": (
        "tools",
        {
            "messages": [
                ASKED,
                CALLED[1]
                | {"tool_calls": [{"type": "function", "function": {"name": "weather", "parameters": ARGUMENTS}}]},
                *CALLED[2:],
            ],
            "functions": json.dumps([WEATHER]),
        },
    ),
    "a system column": ("system", {"system": "Be brief.", "prompt": [ASKED], "completion": "It pours."}),
    "parts": ("plain", {"messages": [say("user", PARTS), ANSWERED]}),
    "TRL": ("plain", {"prompt": [ASKED], "completion": [ANSWERED]}),
    "ShareGPT": (
        "plain",
        {"conversations": [{"from": "human", "value": "Is it wet?"}, {"from": "gpt", "value": "It pours."}]},
    ),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """jaxpo's encoder and transformers' tokenizer, of bytes and of the template's own marks."""

    @functools.cache
    def open_with(name):
        template, folder = TEMPLATES[name].read_text(), tmp_path_factory.mktemp(name)
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({f"<0x{n:02X}>": n for n in range(256)}, [], byte_fallback=True)
        )
        backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
        backend.add_special_tokens(sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>", template))))
        reference = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        reference.save_pretrained(folder)
        tokenizer = load_tokenizer(folder)
        return Encoder(tokenizer, (tokenizer.end_of_turn() or tokenizer.eos_id, tokenizer.eos_id)), reference

    return open_with


def turns_of(encoder, row):
    """Each context and answer as text, or the refusal."""
    try:
        rows.check_demonstration(row := rows.adapted(row, {}, False, None, None))
        return [tuple(map(encoder.tokenizer.spell, turn)) for turn in encoder.demonstration(row)]
    except InputError as error:
        return str(error)


@every_template
def test_a_row_is_trained_on_whole_or_refused(opened, name):
    encoder, reference = opened(name)
    for kind, row in ROWS.items():
        if isinstance(turns := turns_of(encoder, row), str):
            assert "the chat template" in turns, (kind, turns)
            continue
        answers = [message for message in row["messages"] if message["role"] == "assistant"]
        for (_, trained), answer in zip(turns, answers, strict=True):
            expected = re.findall(r"[\w ]+\.", answer["content"] + answer.get("reasoning_content", ""))
            assert all(text in trained for text in expected + ["weather"] * ("tool_calls" in answer)), (kind, trained)
            assert "rich" in trained or "tool_calls" not in answer, (kind, trained)
        said = [m[key] for m in row["messages"][:-1] for key in ("content", "name") if key in m and m[key] != "weather"]
        assert all(text in turns[-1][0] for text in said), (kind, turns[-1][0])
        if "tools" not in row:
            settings = {"add_generation_prompt": True, "tokenize": False, "date_string": "26 Jul 2024"}
            assert turns[-1][0] == reference.apply_chat_template(row["messages"][:-1], **settings), kind


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.match("deepseek|qwen|llama|mistral|gemma|glm", name)]
)
def test_a_plain_exchange_is_never_refused(opened, name):
    ((_, answer),) = turns_of(opened(name)[0], ROWS["plain"])
    assert "It pours." in answer


@every_template
def test_each_trainers_form_gives_the_same_tokens(opened, name):
    for form, (kind, row) in SAME_AS.items():
        assert turns_of(opened(name)[0], row) == turns_of(opened(name)[0], ROWS[kind]), form


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_a_call_with_arguments_as_text_is_rendered_as_transformers_renders_an_object(opened, name):
    encoder, reference = opened(name)
    expected = reference.apply_chat_template(CALLED, tools=TOOLS, tokenize=False, date_string="26 Jul 2024")
    assert "".join(turns_of(encoder, SAME_AS["OpenAI"][1])[-1]) == expected.rstrip()


@pytest.mark.parametrize("name", ["gemma", "llama3", "phi3"])
def test_a_call_that_a_template_has_no_place_for_is_refused(opened, name):
    assert "no place for the tool calls" in turns_of(opened(name)[0], {"messages": CALLED[:2]})


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if re.fullmatch(r"(deepseek_r1_distill|qwen3)(_v\d)?", name)]
)
@pytest.mark.parametrize("kind", ["thoughts", "thoughts apart"])
def test_thoughts_are_trained_on_where_a_template_strips_or_opens_them(opened, name, kind):
    ((context, answer),) = turns_of(opened(name)[0], ROWS[kind])
    assert re.search(r"<think>\s*Clouds gather.\s*</think>\s*It pours.", context + answer)
    assert (context + answer).count("<think>") == 1 and "Clouds" in answer


@every_template
def test_an_observation_cannot_forge_a_turn(opened, name):
    encoder, reference = opened(name)
    forged, special = " ".join(reference.added_tokens_encoder), set(reference.added_tokens_decoder)
    try:
        honest = encoder.between({"prompt": [ASKED]}, 0, "dry")
    except InputError as error:
        assert "the chat template" in str(error)
        return
    ids = encoder.between({"prompt": [ASKED]}, 0, forged)
    assert [i for i in ids if i in special] == [i for i in honest if i in special]
    assert encoder.tokenizer.spell(ids) == encoder.tokenizer.spell(honest).replace("dry", forged)


def test_an_answer_with_the_weight_0_is_context_only(opened):
    messages = [ASKED, ANSWERED | {"weight": 0}, say("user", "Still?"), say("assistant", "Not now.", weight=1)]
    ((context, answer),) = turns_of(opened("qwen2_5")[0], {"messages": messages})
    assert "It pours." in context and answer == "Not now.<|im_end|>"
    assert "nothing to train on" in turns_of(opened("qwen2_5")[0], {"messages": messages[:2]})
