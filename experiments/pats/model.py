"""A transformer of one block, which is enough for the locks and far cheaper than `tiny`."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float, Int


class OneBlock(nnx.Module):
    max_length = 32

    def __init__(self, vocab_size: int, rngs: nnx.Rngs, width: int = 48, heads: int = 4) -> None:
        self.tokens = nnx.Embed(vocab_size, width, rngs=rngs)
        self.head = nnx.Embed(vocab_size, width, rngs=rngs)
        self.heads_in = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.heads_out = nnx.LinearGeneral((heads, width // heads), width, axis=(-2, -1), rngs=rngs)
        self.up, self.down = nnx.Linear(width, 2 * width, rngs=rngs), nnx.Linear(2 * width, width, rngs=rngs)
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"], attend: Callable[..., Array]
    ) -> Float[Array, "B S D"]:
        """It needs no positions, because every token names its dial."""
        x = self.tokens(tokens)
        query, key, value = self.heads_in(self.norm(x)).transpose(2, 0, 1, 3, 4)
        x += self.heads_out(attend(query, key, value))
        x += self.down(nnx.relu(self.up(self.norm(x))))
        return self.norm(x)

    def unembedding(self) -> Float[Array, "V D"]:
        return self.head.embedding[...]
