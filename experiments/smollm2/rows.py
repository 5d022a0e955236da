"""Write the sums below 20 with worked references, such as `9 + 8 = 17`, beside this file in `data/`.

RRPO continues from parts of a reference, and a bare number has none.
"""

import json
from pathlib import Path

from jaxpo.data import procedural

if __name__ == "__main__":
    folder = Path(__file__).parent / "data"
    folder.mkdir(exist_ok=True)
    for split in ("train", "validation", "test"):
        lines = []
        for row in procedural.generate("sums:below=20", split):
            worked = f"{row['prompt'].removeprefix('What is ').removesuffix('?')} = {row['answer']}"
            lines.append(json.dumps(row | {"completion": worked}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))
