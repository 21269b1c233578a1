"""Whether `adapt` takes a length, so that no other command recommends one that it would refuse."""

from typing import Any

from lengthgen.pretrained.model_info import own_window
from lengthgen.probe.stand_ins import MOST_TOKENS


def length_refusal(text_config: Any, trained: int, length: int) -> str | None:
    """Why a model with RoPE cannot be adapted to this length, or None."""
    short = min(trained, MOST_TOKENS)
    if length <= short:
        return f"the length must be above {short:,}, which the test calls short"
    window = own_window(text_config)
    if window is not None and window < length:
        return f"every layer sees only the last {window:,} tokens, and nothing older"
    return None
