import io

import pytest
import sentencepiece
import tokenizers
import transformers

import jaxpo
from jaxpo.data import rows
from jaxpo.data.sources import Task
from jaxpo.data.tokenize import Encoder
from jaxpo.data.tokenizers import ByteTokenizer, load_tokenizer
from tests import helpers

END, USER, ASSISTANT = 256, 258, 259
BYTES = Encoder(ByteTokenizer(), (END,))


def say(role, content):
    return {"role": role, "content": content}


def toy(folder, bos_id=1, template="$A", chat="{{ messages[0]['content'] }}"):
    """A real Hugging Face tokenizer in which "hi" is 7, EOS is 2, and "ab" is one token."""
    vocabulary = {"<s>": bos_id, "<unk>": 1 - bos_id, "</s>": 2, "a": 3, "b": 4, "h": 5, "i": 6, "hi": 7, "ab": 8}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("h", "i"), ("a", "b")]))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", bos_id), ("</s>", 2)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat
    )
    wrapped.save_pretrained(folder)
    return Encoder(load_tokenizer(folder), (2,))


@pytest.mark.parametrize("bos_id", [0, 1])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_text_and_chat_both_start_with_exactly_one_bos(tmp_path, bos_id, opening):
    encoder = toy(tmp_path, bos_id, "<s> $A", opening + "{{ messages[0]['content'] }}")
    assert encoder.prompt({"prompt": "hi"}) == encoder.prompt({"prompt": [say("user", "hi")]}) == (bos_id, 7)


def test_no_bos_is_added_where_the_tokenizer_adds_none(tmp_path):
    assert toy(tmp_path).prompt({"prompt": "hi"}) == (7,)


def test_eos_never_reaches_a_prompt(tmp_path):
    encoder = toy(tmp_path, template="<s> $A </s>")
    assert encoder.prompt({"prompt": "hi"}) == (1, 7)
    assert encoder.demonstration({"prompt": "hi", "completion": "a"}) == [((1, 7), (3, 2))]


def test_a_token_never_spans_the_prompt_and_the_completion(tmp_path):
    assert toy(tmp_path).demonstration({"prompt": "a", "completion": "b"}) == [((3,), (4, 2))]


def test_a_template_that_refuses_or_is_missing_is_reported(tmp_path):
    with pytest.raises(jaxpo.InputError, match="roles must alternate"):
        toy(tmp_path / "a", chat="{{ raise_exception('roles must alternate') }}").prompt({"prompt": [say("user", "a")]})
    with pytest.raises(jaxpo.InputError, match="no chat template"):
        toy(tmp_path / "b", chat=None).prompt({"prompt": [say("user", "a")]})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, [((97,), (98, END))]),
        ({"prompt": "a", "completion": "b<|end|>"}, [((97,), (98, END))]),
        ({"text": "abc"}, [((97,), (98, 99, END))]),
        ({"prompt": [say("user", "a")], "completion": "b"}, [((USER, 97, END, ASSISTANT), (98, END))]),
        (
            {"prompt": [say("user", "a")], "completion": [say("assistant", "b")]},
            [((USER, 97, END, ASSISTANT), (98, END))],
        ),
        ({"messages": [say("user", "a"), say("assistant", "b")]}, [((USER, 97, END, ASSISTANT), (98, END))]),
    ],
)
def test_each_row_format_trains_the_completion_and_one_stop_token(row, expected):
    rows.check_demonstration(row)
    assert BYTES.demonstration(row) == expected


def test_a_real_conversation_trains_only_the_assistant_in_one_row(smol):
    tokenizer = load_tokenizer(smol)
    messages = [say("user", "Hi"), say("assistant", "Hello there."), say("user", "2 + 2?"), say("assistant", "4")]
    turns = tuple(jaxpo.Turn(*turn) for turn in Encoder(tokenizer, (2,)).demonstration({"messages": messages}))
    batch = jaxpo.to_batch([jaxpo.Episode((0, 0), Task({}, ""), turns)])
    reference = transformers.AutoTokenizer.from_pretrained(smol)
    assert len(batch.prompts) == 1
    assert reference.decode(batch.tokens[batch.mask].tolist()) == "Hello there.<|im_end|>4<|im_end|>"
    assert list(turns[-1].context + turns[-1].ids) == reference.apply_chat_template(messages)["input_ids"][:-1]


def test_sentencepiece_ids_are_the_librarys_own(spiece):
    encoder, reference = (
        Encoder(load_tokenizer(spiece), (1,)),
        sentencepiece.SentencePieceProcessor(model_file=str(spiece)),
    )
    ((context, ids),) = encoder.demonstration({"prompt": "Translate this:", "completion": " good morning"})
    assert [*context, *ids] == [*reference.encode("Translate this: good morning"), 1]
    assert encoder.tokenizer.decode(ids) == "good morning"
    with pytest.raises(jaxpo.InputError, match="Start the completion with a space"):
        encoder.demonstration({"prompt": "morn", "completion": "ing"})
    with pytest.raises(jaxpo.InputError, match="no chat template"):
        encoder.prompt({"prompt": [say("user", "a")]})


def test_a_sentencepiece_file_with_a_bos_trains_and_its_run_loads_again(tmp_path, rows_file):
    written, text = io.BytesIO(), ["0123456789+=", "12+34=46"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=written, model_type="char", minloglevel=2
    )
    (tmp_path / "digits.model").write_bytes(written.getvalue())
    run = helpers.train("sft", rows_file, tmp_path / "run", tokenizer=tmp_path / "digits.model", steps=1)
    reference = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    assert load_tokenizer(run.path / "model").encode("1+2=", start=True) == (1, *reference.encode("1+2="))
    assert helpers.weights_of(run)["embedding"].shape[0] == reference.vocab_size()


def test_an_alpaca_input_that_pandas_wrote_as_nan_is_blank():
    row = {"instruction": "Say hi", "input": float("nan"), "output": "Hi"}
    assert rows.adapt(Task(row, "test"), {}, False, None).row["prompt"] == "Say hi\n\n"


def test_columns_chat_and_system_adapt_a_row():
    task = rows.adapt(Task({"q": "a", "s": "b"}, ""), rows.parse_columns("prompt=q, answer=s"), chat=True, system="S")
    assert task.row == {"q": "a", "s": "b", "answer": "b", "prompt": [say("system", "S"), say("user", "a")]}
    assert rows.prompt_text(task.row) == "a"


def test_a_conversation_is_sampled_from_without_its_final_answer():
    assert BYTES.prompt({"messages": [say("user", "a"), say("assistant", "b")]}) == (USER, 97, END, ASSISTANT)


def test_an_id_that_the_model_has_and_the_tokenizer_lacks_is_spelt_as_nothing(spiece):
    for tokenizer in (ByteTokenizer(), load_tokenizer(spiece)):
        ids = tokenizer.encode("one two", start=False)
        assert tokenizer.spell([*ids, tokenizer.vocab_size + 3]).strip() == "one two"
