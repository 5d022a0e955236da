"""Three tokenizers behind one interface: bytes, a SentencePiece file, and Hugging Face's."""

import array
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from jaxpo.data import thoughts
from jaxpo.errors import InputError, first_line, require

Ids = tuple[int, ...]
Messages = Sequence[Mapping[str, Any]]

# Written beside an exported tokenizer that jaxpo implements itself, to name the implementation.
_MARKER = "jaxpo_tokenizer.json"
_SENTENCEPIECE_FILE = "tokenizer.model"
# Llama 3.2's template would write today's date, and so change every prompt at midnight. This is its own fallback.
_TEMPLATE_DATE = "26 Jul 2024"
_REMEMBERED = 2048  # texts; a step's rows are encoded during the step before it


class Tokenizer(Protocol):
    """What any model's tokenizer offers, whatever file it came from."""

    vocab_size: int
    eos_id: int | None
    template: str  # the source of a chat template that the model was published with

    def __hash__(self) -> int: ...

    @property
    def marks(self) -> Sequence[str]:
        """The texts that become special tokens, or others that set out a conversation."""

    def pieces(self) -> Iterable[str]:
        """Its vocabulary as stored."""

    def encode(self, text: str, *, start: bool) -> Ids:
        """Ids of the text, never with an EOS added. If `start`, they open with BOS where the tokenizer adds one."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without special tokens."""

    def spell(self, ids: Sequence[int]) -> str:
        """The text of the ids, with them. A model may have more ids than its tokenizer, and those have no text."""

    def render_chat(self, messages: Messages, *, generation_prompt: bool, tools: Any = None, **variables: Any) -> str:
        """The messages through the chat template, which is also given the `variables`."""

    def save(self, folder: Path) -> None:
        """Write files that both `load_tokenizer` and transformers open."""


class ByteTokenizer:
    """UTF-8 bytes, and a few special tokens for chat. It adds no BOS."""

    _SPECIAL = ("<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|developer|>")
    _TEMPLATE = (
        "{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    vocab_size = 256 + len(_SPECIAL)
    eos_id: int | None = 256
    template = ""
    marks: Sequence[str] = _SPECIAL

    def pieces(self) -> Iterable[str]:
        return ()

    def encode(self, text: str, *, start: bool) -> Ids:
        ids: list[int] = []
        for piece in re.split(f"({'|'.join(map(re.escape, self._SPECIAL))})", text):
            ids.extend([256 + self._SPECIAL.index(piece)] if piece in self._SPECIAL else piece.encode())
        return tuple(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    def spell(self, ids: Sequence[int]) -> str:
        pieces = (bytes([i]) if i < 256 else self._SPECIAL[i - 256].encode() for i in ids if i < self.vocab_size)
        return b"".join(pieces).decode(errors="replace")

    def render_chat(self, messages: Messages, *, generation_prompt: bool, tools: Any = None, **variables: Any) -> str:
        turns = "".join(f"<|{message['role']}|>{message.get('content')}<|end|>" for message in messages)
        return turns + ("<|assistant|>" if generation_prompt else "")

    def save(self, folder: Path) -> None:
        import tokenizers

        # With no merges and only byte pieces, BPE falls back to bytes for everything.
        pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
        backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
        backend.add_special_tokens(list(self._SPECIAL))
        backend.save(str(folder / "tokenizer.json"))
        end = self._SPECIAL[0]
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
        _write_settings(folder, "byte", settings | {"chat_template": self._TEMPLATE})


class SentencePieceTokenizer:
    """A bare `.model` file. It adds BOS if the file defines one, and has no chat template."""

    template = ""
    marks: Sequence[str] = ()  # it never reads its control symbols from text

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"{path} is not a SentencePiece model: {error}") from error
        self.vocab_size = self._processor.vocab_size()
        self.eos_id = self._processor.eos_id() if self._processor.eos_id() >= 0 else None

    def pieces(self) -> Iterable[str]:
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    def encode(self, text: str, *, start: bool) -> Ids:
        return tuple(self._processor.encode(text, add_bos=start and self._processor.bos_id() >= 0))

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([i for i in ids if i < self.vocab_size])

    def spell(self, ids: Sequence[int]) -> str:
        return "".join(self._processor.id_to_piece([i for i in ids if i < self.vocab_size])).replace("\u2581", " ")

    def render_chat(self, messages: Messages, *, generation_prompt: bool, tools: Any = None, **variables: Any) -> str:
        raise InputError("a SentencePiece file has no chat template. Give text, or a Hugging Face tokenizer.")

    def save(self, folder: Path) -> None:
        processor = self._processor
        (folder / _SENTENCEPIECE_FILE).write_bytes(processor.serialized_model_proto())
        ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id()}
        settings = {f"{name}_token": processor.id_to_piece(i) for name, i in ids.items() if i >= 0}
        pattern = "bos" if "bos_token" in settings else "none"
        settings |= {"tokenizer_class": "SentencePieceBackend", "special_tokens_pattern": pattern}
        _write_settings(folder, "sentencepiece", settings)


class HubTokenizer:
    """Whatever transformers' `AutoTokenizer` opens. Code in the model's repository is never run."""

    def __init__(self, folder: Path, reads_config: bool = True) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it warns that PyTorch is absent
        from transformers import AutoTokenizer, PreTrainedConfig

        config = None if reads_config else PreTrainedConfig()
        try:
            self._backend = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:  # transformers raises many types for a bad file
            raise InputError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}") from error
        self.vocab_size = len(self._backend)
        self.eos_id = self._backend.eos_token_id
        template = self._backend.chat_template or ""
        self.template = "".join(template.values()) if isinstance(template, dict) else template
        added = self._backend.added_tokens_decoder
        self._hidden = {i for i, token in added.items() if token.special and token.content not in thoughts.TAGS}
        self._spelt: dict[int, list[int]] = {}
        self._ids = functools.lru_cache(_REMEMBERED)(self._encode)
        self._text = functools.lru_cache(_REMEMBERED)(self._render)
        # What the tokenizer puts before text; what it puts after (an EOS) must not reach a prompt.
        plain, marked = (self._backend.encode("a", add_special_tokens=special) for special in (False, True))
        self._opening = tuple(marked[: marked.index(plain[0])]) if plain else ()

    @functools.cached_property
    def marks(self) -> Sequence[str]:
        """DeepSeek's tokens for the speakers are not flagged as special, so those of a plain exchange count too."""
        exchange = ""
        if self.template:
            with contextlib.suppress(InputError):
                exchange = self.render_chat([{"role": "user", "content": "a"}], generation_prompt=True)
        added = self._backend.added_tokens_decoder.values()
        found = (token.content for token in added if token.special or token.content in exchange)
        return [mark for mark in found if len(mark.strip()) > 1 and mark not in thoughts.TAGS]

    def pieces(self) -> Iterable[str]:
        return self._backend.get_vocab()

    def keep_below(self, size: int) -> bool:
        """Spell out the added tokens from this id on; false if there are others. Gemma 3 1B lacks its last token."""
        added, surplus = self._backend.added_tokens_decoder, range(size, self.vocab_size)
        self._spelt = {i: [j for c in added[i].content for j in self._plain(c)] for i in surplus if i in added}
        self._ids.cache_clear()
        return len(self._spelt) == len(surplus)

    def end_of_turn(self) -> int | None:
        """The special token that follows an answer in the chat template. A base model's config may not list it."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "probe"}]
        try:
            _, found, rest = self.render_chat(messages, generation_prompt=False).rpartition("probe")
        except InputError:
            return None
        return next((i for i in self._plain(rest) if i in self._hidden), None) if found else None

    def _plain(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False, verbose=False)

    def _encode(self, text: str) -> Sequence[int]:
        """As an array: a tuple takes nine times the memory, which for all the long texts remembered is gigabytes."""
        ids = self._plain(text)
        if not self._spelt.keys().isdisjoint(ids):
            ids = [j for i in ids for j in self._spelt.get(i, (i,))]
        return array.array("i", ids)

    def encode(self, text: str, *, start: bool) -> Ids:
        ids = tuple(self._ids(text))
        return self._opening + ids if start and ids[: len(self._opening)] != self._opening else ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([i for i in ids if i < self.vocab_size and i not in self._hidden])

    def spell(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def render_chat(self, messages: Messages, *, generation_prompt: bool, tools: Any = None, **variables: Any) -> str:
        variables |= {"add_generation_prompt": generation_prompt, "date_string": _TEMPLATE_DATE}
        return self._text(json.dumps([list(map(dict, messages)), tools, variables], default=str))

    def _render(self, as_json: str) -> str:
        import jinja2

        messages, tools, variables = json.loads(as_json)
        require(self.template, "the tokenizer has no chat template. Give text and --no-chat, or an instruct model.")
        try:
            return self._backend.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refused these messages: {error}") from error

    def save(self, folder: Path) -> None:
        self._backend.save_pretrained(folder)


def load_tokenizer(path: Path, reads_config: bool = True) -> Tokenizer:
    """The tokenizer in a SentencePiece file or a model's folder.

    Args:
        reads_config: False for a model that transformers does not know, and would warn about.
    """
    if path.is_file():
        return SentencePieceTokenizer(path)
    if (path / _MARKER).exists():
        is_bytes = json.loads((path / _MARKER).read_bytes())["kind"] == "byte"
        return ByteTokenizer() if is_bytes else SentencePieceTokenizer(path / _SENTENCEPIECE_FILE)
    if (path / "tokenizer_config.json").exists() or (path / "tokenizer.json").exists():
        return HubTokenizer(path, reads_config)
    models = sorted(path.glob("*.model"))
    require(models, f"{path} holds no tokenizer. Name one with --tokenizer.")
    return SentencePieceTokenizer(models[0])


def _write_settings(folder: Path, kind: str, settings: Mapping[str, Any]) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / _MARKER).write_text(json.dumps({"format_version": 1, "kind": kind}))
