"""Run by `test_faults.py` in a mount namespace of its own: one run, tried on a disk of each size.

With `SIZE@STEP`, another program takes all the space during that step.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jaxpo
from tests import helpers

disk, copy, attempts, options = sys.argv[1:]
filler = Path(disk, "filler")


def high_bytes(completion_ids, episode):
    if str(episode.id[0]) == os.environ["FILLED_AT"]:
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass
    return helpers.high_bytes(completion_ids)


subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
for attempt in attempts.split(","):
    size, _, os.environ["FILLED_AT"] = attempt.partition("@")
    subprocess.run(["mount", "-o", f"remount,size={size}", "tmpfs", disk], check=True)
    try:
        helpers.train("grpo", out=f"{disk}/run", reward=high_bytes, **json.loads(options))
    except jaxpo.InputError as error:
        print(error)
    filler.unlink(missing_ok=True)
shutil.copytree(f"{disk}/run", copy)
