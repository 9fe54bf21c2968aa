"""Tokenizing a text model's prompts. The library's own call spends as long on offsets and checks as on tokens."""

from typing import Any

import transformers

# A class that overrides one of these may do more than its backend.
WRAPPERS = ("encode", "_encode_plus")


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    """What `tokenizer.encode` gives."""
    tokens: list[int]
    if _is_just_its_backend(tokenizer):
        tokens = tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    else:  # which also turns off any truncation or padding that the backend was left with
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return tokens


def _is_just_its_backend(tokenizer: Any) -> bool:
    plain = transformers.PreTrainedTokenizerFast
    if not all(getattr(type(tokenizer), name, None) is getattr(plain, name) for name in WRAPPERS):
        return False
    backend = tokenizer.backend_tokenizer
    return not (
        backend.truncation or backend.padding or backend.encode_special_tokens != tokenizer.split_special_tokens
    )
