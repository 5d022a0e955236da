"""A function in place of the sampler, so that a method meets a policy whose every answer is known."""

from jaxpo.context import context
from jaxpo.rollout.episodes import Turn


def script(monkeypatch, policy):
    """`policy(text, episode)` gives the action for a context. Returns the list of contexts that it is asked about."""
    asked = []

    class Actor:
        def __init__(self, model, tokenizer, *_, **__):
            self.tokenizer, self.tokens = tokenizer, 0

        def __call__(self, number, playing):
            return list(map(self.turn, playing.values()))

        def turn(self, position):
            asked.append(self.tokenizer.decode(position.context))
            text = policy(asked[-1], position.episode)
            ids = (*self.tokenizer.encode(text, start=False), self.tokenizer.eos_id)
            self.tokens += len(ids)
            return Turn(position.context, ids, text, logp=(0.0,) * len(ids))

    monkeypatch.setattr(context, "PolicyActor", Actor)
    return asked
