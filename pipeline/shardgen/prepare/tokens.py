"""Tokenizing a text model's prompts. The library's own call spends as long on offsets and checks as on tokens."""

from typing import Any, cast

import transformers

# A class that overrides one of these may do more than its backend.
WRAPPERS = ("encode", "_encode_plus")


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    """What `tokenizer.encode` gives."""
    if _is_just_its_backend(tokenizer):
        (encoded,) = tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return cast(list[int], encoded.ids)
    # This also turns off any truncation or padding that the backend was left with.
    return cast(list[int], tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _is_just_its_backend(tokenizer: Any) -> bool:
    plain = transformers.PreTrainedTokenizerFast
    if not all(getattr(type(tokenizer), name, None) is getattr(plain, name) for name in WRAPPERS):
        return False
    backend = tokenizer.backend_tokenizer
    return not (
        backend.truncation or backend.padding or backend.encode_special_tokens != tokenizer.split_special_tokens
    )
