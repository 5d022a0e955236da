"""A frozen helper model behind an OpenAI-compatible server. Its replies are kept with the run, so a resume is exact."""

import contextlib
import dataclasses
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxpo.errors import Unavailable, first_line, missing_extra, require, require_at_least

PREFIX = "openai:"
_ALTERNATIVES = 20  # the most that OpenAI gives


class Reply(NamedTuple):
    """An endpoint's answer: its text, and if they were asked for, the log-probabilities of likely first tokens."""

    text: str
    first_tokens: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A model that is served elsewhere. The key is read from OPENAI_API_KEY, and sent only to OPENAI_BASE_URL.

    Attributes:
        model: Its name on the server.
        base_url: The server, if it is not OPENAI_BASE_URL. It gets no key but that of `key_variable`.
        key_variable: The environment variable that holds the key for that server.
        threads: How many requests may be under way at once.
        retries: How often to repeat a request that could not connect, timed out or was turned away for now.
        seconds: How long to wait for a reply.
    """

    model: str
    _: dataclasses.KW_ONLY
    base_url: str | None = dataclasses.field(default=None, compare=False)
    key_variable: str | None = dataclasses.field(default=None, compare=False)
    threads: int = dataclasses.field(default=16, compare=False)
    retries: int = dataclasses.field(default=6, compare=False)
    seconds: float = dataclasses.field(default=300.0, compare=False)

    def __post_init__(self) -> None:
        require(self.model, f"Name the server's model, as in {PREFIX}NAME.")
        require_at_least(1, threads=self.threads)
        require_at_least(0, retries=self.retries)

    @staticmethod
    def named(name: Any) -> "Endpoint | None":
        """That of `openai:MODEL`, or None if the name is of another kind."""
        if isinstance(name, str) and name.startswith(PREFIX):
            return Endpoint(name.removeprefix(PREFIX))
        return name if isinstance(name, Endpoint) else None

    def check(self, *, first_tokens: bool = False) -> Reply:
        """Refuse, before training, a server that does not answer as it will have to."""
        with dataclasses.replace(self, retries=min(self.retries, 1))._client() as client:
            return self._request(client, self._body("Say Yes.", 1, 0.0, None, first_tokens))

    def ask(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        first_tokens: bool = False,
    ) -> list[Reply]:
        """A reply to each text or conversation. Within a run, a request that is the same is sent only once."""
        bodies = [self._body(prompt, max_tokens, temperature, seed, first_tokens) for prompt in prompts]
        server = self.base_url  # two may give their models one name
        keys = [hashlib.sha256(json.dumps([server, body], sort_keys=True).encode()).hexdigest()[:32] for body in bodies]
        kept = _current or _Replies(None)
        if missing := {key: body for key, body in zip(keys, bodies, strict=True) if key not in kept.by_key}:
            with self._client() as client:
                pool = ThreadPoolExecutor(self.threads, "jaxpo-endpoint")
                try:
                    list(pool.map(lambda key: kept.add(key, self._request(client, missing[key])), missing))
                finally:
                    pool.shutdown(wait=False, cancel_futures=True)
        return [kept.by_key[key] for key in keys]

    def _body(self, prompt: Any, max_tokens: int, temperature: float, seed: int | None, first_tokens: bool) -> Any:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
        body: dict[str, Any] = {"model": self.model, "messages": messages, "max_completion_tokens": max_tokens}
        body |= {"temperature": temperature} | ({} if seed is None else {"seed": seed})
        return body | ({"logprobs": True, "top_logprobs": _ALTERNATIVES} if first_tokens else {})

    def _client(self) -> Any:
        try:
            import openai
        except ImportError as error:
            raise missing_extra(f"The model {PREFIX}{self.model}", "openai") from error
        variable = self.key_variable or ("OPENAI_API_KEY" if self.base_url is None else "")
        require(os.environ.get(variable) or not self.key_variable, f"The variable {variable} holds no key.")
        if not (self.base_url or os.environ.get("OPENAI_BASE_URL")):
            example = "as in http://localhost:8080/v1"
            raise Unavailable(f"Set OPENAI_BASE_URL to the server of {PREFIX}{self.model}, {example}.")
        key = os.environ.get(variable) or "none"  # the client insists on one, though a local server needs none
        return openai.OpenAI(base_url=self.base_url, api_key=key, max_retries=self.retries, timeout=self.seconds)

    def _request(self, client: Any, body: Mapping[str, Any]) -> Reply:
        import openai

        about = f"The server of {PREFIX}{self.model}, at {client.base_url.host},"
        try:
            answer = client.chat.completions.create(**body)
        except openai.OpenAIError as error:
            raise Unavailable(
                f"{about} did not answer: {first_line(error).replace(client.api_key, '***')[:300]}"
            ) from None
        require(getattr(answer, "choices", None), f"{about} sent no chat completion. Should its address end in /v1?")
        choice, first_tokens = answer.choices[0], {}
        if body.get("logprobs"):
            require(choice.logprobs is not None, f"{about} gives no log-probabilities, which this needs.")
            likely = choice.logprobs.content[0].top_logprobs if choice.logprobs.content else ()
            first_tokens = {one.token: one.logprob for one in reversed(likely)}
        return Reply(choice.message.content or "", first_tokens)


class _Replies:
    """Each host appends to a file of its own, and reads them all. A resume cuts none of them back."""

    def __init__(self, folder: Path | None) -> None:
        self.by_key: dict[str, Reply] = {}
        self._folder, self._lock = folder, threading.Lock()
        for path in sorted(folder.glob("*.jsonl")) if folder else ():
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # cut short by a kill
                    key, *reply = json.loads(line)
                    self.by_key.setdefault(key, Reply(*reply))

    def add(self, key: str, reply: Reply) -> None:
        with self._lock:
            if key not in self.by_key and self._folder is not None:
                self._folder.mkdir(exist_ok=True)
                with (self._folder / f"host{jax.process_index()}.jsonl").open("a") as file:
                    file.write("\n" + json.dumps([key, *reply]))
            self.by_key.setdefault(key, reply)


_current: _Replies | None = None  # a reward function has no context through which to reach its run


@contextlib.contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    global _current
    outer, _current = _current, _Replies(folder)
    try:
        yield
    finally:
        _current = outer
