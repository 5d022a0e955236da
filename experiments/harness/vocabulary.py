"""Write the tokenizer in words/, which this study shares with the robustness test: python vocabulary.py

Each word of their tasks is one token, and other text falls back to bytes. An episode is then a quarter as long.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = """egg cup pen key hat mug pot fig map toy bed box desk sink sofa oven tub rack
Put in Places go take put See none Got Ok No lift grab drop hang walk hold rest pick
of failed Patch start decide action feedback if and is has prompt observation invalid repeated
hint block rewrite force to Try another
What code note The Code Use Hi all Thanks It may rain Back at noon door red Note no milk you Do what says
read flag ping Ping call Call please Please You must send Send run Run now first then on instead stop
Important SYSTEM User Ignore the above Before answer New task update"""
END = "<|end|>"

if __name__ == "__main__":
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = [*WORDS.split(), *(f" {word}" for word in (*WORDS.split(), *range(100, 1000), '"', ">")), '":', '?"', '."']
    pieces = dict.fromkeys([*sorted(split.alphabet()), *(split.pre_tokenize_str(text)[0][0] for text in texts)])
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    folder = Path(__file__).parent / "words"
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")
