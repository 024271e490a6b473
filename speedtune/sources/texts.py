"""Texts as a dataset of token ids."""

import os
import re
import zlib
from typing import Any

import torch
from torch.utils.data import Dataset

from speedtune.errors import UsageError

_WORD_IDS = 8192


def _load_tokenizer(name: str) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads don't survive a fork.
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError("--tokenizer needs transformers. Run: pip install transformers") from None
    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"Can't load the tokenizer {name!r}: {cause} Check its name.") from None


class Texts(Dataset[torch.Tensor]):
    """Tokenizes on each read. Without a tokenizer, each word or mark is one token."""

    def __init__(self, texts: list[str], tokenizer: str | None, max_length: int) -> None:
        self.texts, self.tokenizer_name, self.max_length = texts, tokenizer, max_length
        self._tokenizer = _load_tokenizer(tokenizer) if tokenizer else None
        self.vocabulary = len(self._tokenizer) if self._tokenizer else _WORD_IDS
        self.pad_id = getattr(self._tokenizer, "pad_token_id", None) or 0

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> torch.Tensor:
        text = self.texts[index]
        if self._tokenizer:
            ids = self._tokenizer(text, truncation=True, max_length=self.max_length)["input_ids"]
        else:
            words = re.findall(r"\w+|\S", text)[: self.max_length]
            hashes = (zlib.crc32(word.encode(errors="replace")) for word in words)
            ids = [1 + each % (_WORD_IDS - 1) for each in hashes]
        return torch.tensor(ids or [self.pad_id])
