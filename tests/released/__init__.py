"""Two promises to the users of release 0.1.0 (commit 0f0fbe4): their programs still run, and their files still open.

`frozen/` holds what that release shipped and what it answered. `record.py` wrote it, and it is never edited.
"""

import json
from pathlib import Path

FROZEN = Path(__file__).parent / "frozen"


def recorded(name):
    return json.loads((FROZEN / f"{name}.json").read_text())
