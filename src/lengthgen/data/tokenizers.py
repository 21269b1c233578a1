"""Text to tokens: UTF-8 bytes, or a Hugging Face tokenizer."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from lengthgen.data.documents import PYTHON_SAMPLE, PYTHON_TOKENIZER
from lengthgen.errors import InputError, describe, require_extra
from lengthgen.store.files import digest

BYTES = "bytes"
_FILE = "tokenizer.json"


class ByteTokenizer:
    """Makes a token of each UTF-8 byte."""

    size = 256
    digest = BYTES
    """Names all that the tokens depend on."""
    unknown: int | None = None
    """The token that stands for any text without one of its own."""

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray | None]:
        """The tokens, and the bytes of text that each covers (None: one each)."""
        return np.frombuffer(text.encode(), np.uint8), None

    def spell(self, token: int) -> str:
        return chr(token) if token < 128 else f"\\x{token:02x}"

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def save(self, folder: Path) -> None:
        pass


class HFTokenizer(ByteTokenizer):
    """Tokenizes with a Hugging Face tokenizer, and adds no special tokens."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # it would split words at random
        backend.encode_special_tokens = True  # a document that mentions one stays plain text
        self.size = max(backend.get_vocab().values()) + 1
        definition = json.loads(backend.to_str())
        self.digest = digest(definition)
        model = definition["model"]
        self.unknown = backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoded = self._backend.encode(text, add_special_tokens=False)
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, "right")  # of each character in UTF-8
        bytes_before = np.concatenate([[0], widths.cumsum()])
        # A token covers all text since the previous token's end, so that every byte counts exactly once.
        ends = np.maximum.accumulate(np.array([end for _, end in encoded.offsets], np.int64))
        ends[-1:] = len(text)
        return np.array(encoded.ids, np.uint32), np.diff(bytes_before[ends], prepend=0)

    def spell(self, token: int) -> str:
        return self.decode([token])

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        self._backend.save(str(folder / _FILE))


def load_tokenizer(name: str, origin: Path, saved: Path | None = None) -> ByteTokenizer:
    """Load a tokenizer by name, from a folder relative to `origin`, or from the copy that a corpus keeps in `saved`."""
    if name == BYTES:
        return ByteTokenizer()
    if name == PYTHON_SAMPLE:
        require_extra("tokenizers", "sample", "the sample tokenizer")
    else:
        require_extra("transformers", "hf", "a Hugging Face tokenizer")
    from tokenizers import Tokenizer

    if saved is not None:
        local = saved / _FILE
    elif name == PYTHON_SAMPLE:
        local = PYTHON_TOKENIZER
    else:
        local = origin / Path(name).expanduser()
    try:
        if local.is_file():
            return HFTokenizer(Tokenizer.from_file(str(local)))
        from transformers import AutoTokenizer  # slow to import

        found = AutoTokenizer.from_pretrained(str(local) if local.is_dir() else name, trust_remote_code=False)
        return HFTokenizer(found.backend_tokenizer)
    except Exception as error:
        raise InputError(f'cannot load "{name}". {describe(error)}', "tokenizer") from error
