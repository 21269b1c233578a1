"""The values under tests/stored/pinned, which a released version gave. They are never made again."""

import json
from pathlib import Path

STORED = Path(__file__).parent.parent / "stored"


def pinned(name):
    return json.loads((STORED / "pinned" / f"{name}.json").read_text("utf-8"))
