"""The text of single tokens, to show beside their log probabilities."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.types.answer import token_text
from shardgen.types.prepared import Logprobs


class TokenTexts(dict[int, str]):
    """By id. A token keeps any space before it, and one that is part of a character is written as its bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> str:
        # Some tokenizers drop the space at the start of a text.
        before, text = (self._decode([*self._anchor, *own]) for own in ((), (token,)))
        text, piece = text.removeprefix(before), self._tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            text = token_text(bytes.fromhex(piece[3:5]))
        elif "\ufffd" in text and set(piece) <= self._bytes.keys():
            text = token_text(bytes(map(self._bytes.__getitem__, piece)))
        self[token] = text
        return text

    def top_logprobs(self, logprobs: Sequence[Logprobs], top: int) -> pa.ListScalar:
        table = np.array(logprobs, np.float32)
        ids, values = table[:, 1 : 1 + top].astype(np.int32).ravel(), table[:, 1 + top :].ravel()
        texts = pa.array(map(self.__getitem__, ids.tolist()), pa.string())
        entries = pa.StructArray.from_arrays([texts, ids, values], ["token", "token_id", "logprob"])
        return pa.ListArray.from_arrays(
            [0, len(table)], pa.ListArray.from_arrays(range(0, len(ids) + 1, top), entries)
        )[0]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _anchor(self) -> list[int]:
        return list(self._tokenizer.encode("a", add_special_tokens=False))

    @cached_property
    def _bytes(self) -> dict[str, int]:
        """By the character that stands for each in a byte-level vocabulary."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}
