"""From a row's tokens to its status. Only a row that ended by itself, with text, is `ok`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardgen.engine.output import Markers, SamplingParams
from shardgen.records import Completion, Result

# Qwen's and Gemma's.
THINKING_MARKERS = (("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought"))


def thinking_markers(tokenizer: Any) -> Markers | None:
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    known = (own for own in THINKING_MARKERS if own[0] in added and own[1] in added)
    return next((Markers(added[opening], added[closing], label) for opening, closing, label in known), None)


class OutputProcessor:
    def __init__(
        self, tokenizer: Any, params: SamplingParams, json_fault: Callable[[str], str | None] | None = None
    ) -> None:
        self._tokenizer, self._params, self._json_fault = tokenizer, params, json_fault
        # Some tokenizers do not flag their end marker as special, and would print it.
        self._unprinted = params.end_tokens & set(tokenizer.added_tokens_decoder)

    def __call__(self, completion: Completion) -> Result:
        tokens, ending = completion.tokens, completion.ending
        result = Result(status="ok", prompt_tokens=completion.prompt_tokens, completion_tokens=len(tokens))
        text, reasoning, still_thinking = self.texts(completion)
        if tokens:
            result = replace(result, generated_text=text, reasoning=reasoning or None, token_ids=list(tokens))
        if completion.failure:
            return replace(result, status=completion.failure.status, error=completion.failure.cause)

        result = replace(result, finish_reason=ending)
        if ending == "loop":
            cause = "the answer repeats itself; try --repetition-penalty, or another prompt"
        elif ending == "length":
            cause = f"{'still thinking after' if still_thinking else 'no end token within'} {len(tokens)} tokens"
            cause += "; raise max_new_tokens"
        elif still_thinking:
            cause = "the model ended without closing its thinking"
        elif not text:
            return replace(
                result, status="empty", error="the model ended its answer without any text; try another prompt"
            )
        elif not self._json_fault or not (fault := self._json_fault(text)):
            return result
        elif ending == "stop":
            cause = f"a stop string cut the answer, which {fault}"
        else:
            return replace(result, status="error", finish_reason=None, error=f"the answer {fault}")
        return replace(result, status="truncated", error=cause)

    def texts(self, completion: Completion) -> tuple[str, str, bool]:
        """The answer, the thinking, and whether that is still open."""
        tokens, markers, thinking = completion.tokens, self._params.markers, completion.began_thinking
        words, thoughts = tokens[:-1] if tokens and tokens[-1] in self._unprinted else tokens, list[int]()
        if markers:
            tokens, words = words, []
            for token in tokens:
                was_thinking, thinking = thinking, markers.thinks_after(token, thinking)
                if token not in markers[:2]:
                    (thoughts if was_thinking else words).append(token)
        text, reasoning = (self._tokenizer.decode(own, skip_special_tokens=True) for own in (words, thoughts))
        if completion.ending == "stop":
            text = text.lstrip() if thoughts or completion.began_thinking else text
            text = text[: min((text.find(stop) for stop in self._params.stop if stop in text), default=None)]
        if markers and not completion.began_thinking:
            reasoning = reasoning.removeprefix(markers.label)
        return text.strip(), reasoning.strip(), thinking
