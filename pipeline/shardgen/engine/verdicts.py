"""From a row's tokens to its status. Only a row that ended by itself, with text, is `ok`."""

from dataclasses import replace
from typing import Any

from shardgen.records import Completion, Result


class Judge:
    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        # Some tokenizers do not flag their end marker as special, and would print it.
        self._markers = end_tokens & set(tokenizer.added_tokens_decoder)

    def __call__(self, completion: Completion) -> Result:
        tokens = completion.tokens
        result = Result(status="ok", prompt_tokens=completion.prompt_tokens, completion_tokens=len(tokens))
        if tokens:
            words = tokens[:-1] if tokens[-1] in self._markers else tokens
            text = self._tokenizer.decode(words, skip_special_tokens=True).strip()
            result = replace(result, generated_text=text, token_ids=tokens)
        if completion.failure:
            return replace(result, status=completion.failure.status, error=completion.failure.cause)
        if tokens[-1] not in self._end_tokens:
            cause = f"no end token within {len(tokens)} tokens; raise max_new_tokens"
            return replace(result, status="truncated", finish_reason="length", error=cause)
        if not result.generated_text:
            cause = "the model ended its answer without any text; try another prompt"
            return replace(result, status="empty", finish_reason="eos", error=cause)
        return replace(result, finish_reason="eos")
