"""From a row's tokens to its status. Only a row that ended by itself, with text, is `ok`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from shardgen.engine.output import SamplingParams, ThinkingMarkers
from shardgen.engine.token_texts import TokenTexts
from shardgen.records import SAMPLE_FIELDS, WORST_FIRST, Completion, RowResult, logprob_lists

# Qwen's and Gemma's.
THINKING_MARKERS = (("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought"))
# With less of the model's probability than this, the likeliest choice says little about what the model would answer.
MIN_CHOICE_MASS = 0.01


def thinking_markers(tokenizer: Any) -> ThinkingMarkers | None:
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    known = (markers for markers in THINKING_MARKERS if markers[0] in added and markers[1] in added)
    return next((ThinkingMarkers(added[opening], added[closing], label) for opening, closing, label in known), None)


class OutputProcessor:
    """Decodes an engine's `Completion` to text and gives it a status, for the `LLM`."""

    def __init__(
        self,
        tokenizer: Any,
        params: SamplingParams,
        json_fault: Callable[[str], str | None] | None = None,
        prefix: str = "",
        choices: Sequence[str] = (),
        sample_extras: Sequence[str] = (),
    ) -> None:
        """`sample_extras` are the fields of a result that each sample has beside the usual ones."""
        self._choices, self._sample_extras, self._token_texts = choices, sample_extras, TokenTexts(tokenizer)
        self._tokenizer, self._params, self._json_fault = tokenizer, params, json_fault
        self._prefix, self._prefix_tokens = prefix, tokenizer.encode(prefix, add_special_tokens=False) if prefix else []
        # Other special tokens are the model's words, such as the places on a page that an OCR model gives.
        self._unprinted = {*params.end_tokens, tokenizer.pad_token_id} & set(tokenizer.added_tokens_decoder)
        self._word = tokenizer.encode("a", add_special_tokens=False)

    def for_request(self, params: SamplingParams, json_fault: Callable[[str], str | None] | None) -> "OutputProcessor":
        other = copy(self)
        other._params, other._json_fault = params, json_fault
        return other

    def __call__(self, completion: Completion) -> RowResult:
        results = [self._with_logprobs(self._result(one), one) for one in (completion, *completion.other_samples)]
        if len(results) == 1:
            return results[0]
        extras = [*self._sample_extras, *logprob_lists(self._params.logprobs)]
        fields = SAMPLE_FIELDS | {name: name for name in extras}
        samples = [{key: getattr(one, name) for key, name in fields.items()} for one in results]
        number, worst = min(enumerate(results), key=lambda pair: WORST_FIRST.index(pair[1].status))
        error = worst.error and f"sample {number}: {worst.error}"
        return replace(results[0], status=worst.status, cause=worst.cause, error=error, samples=samples)

    def _with_logprobs(self, result: RowResult, completion: Completion) -> RowResult:
        if (top := self._params.logprobs) is None or not completion.tokens:
            return result
        own, texts = [row[0] for row in completion.logprobs], self._token_texts
        return replace(
            result,
            logprob=sum(own),
            tokens=[texts[token] for token in completion.tokens],
            token_logprobs=own,
            top_logprobs=texts.top_logprobs(completion.logprobs, top) if top else None,
        )

    def _result(self, completion: Completion) -> RowResult:
        tokens, ending = completion.tokens, completion.ending
        result = RowResult(status="ok", prompt_tokens=completion.prompt_tokens, completion_tokens=len(tokens))
        text, reasoning, still_thinking = self._texts(completion)
        if tokens:
            result = replace(result, generated_text=text, reasoning=reasoning or None, token_ids=list(tokens))
        if failure := completion.failure:
            return replace(result, status=failure.status, cause=failure.cause, error=failure.message)

        result = replace(result, finish_reason=ending)
        if probs := completion.choice_probs:
            text = (self._prefix + self._choices[probs.index(max(probs))]).strip()
            result = replace(result, generated_text=text, choice_probs=probs, choice_mass=completion.choice_mass)
            if (mass := completion.choice_mass or 0) >= MIN_CHOICE_MASS:
                return result
            error = f"the model gives all choices together a probability of {mass:.2g}; ask for them in the prompt"
            return replace(result, status="empty", cause="no_choice", error=error)
        truncated = partial(replace, result, status="truncated")
        if ending == "loop":
            return truncated(
                cause="loop", error="the answer repeats itself; try --repetition-penalty, or another prompt"
            )
        if ending == "length":
            problem = "still thinking after" if still_thinking else "no end token within"
            return truncated(cause="token_limit", error=f"{problem} {len(tokens)} tokens; raise max_new_tokens")
        if still_thinking:
            return truncated(cause="unclosed_thinking", error="the model ended without closing its thinking")
        if text.strip() == self._prefix.strip():
            error = "the model ended its answer without any text; try another prompt"
            return replace(result, status="empty", cause="empty_answer", error=error)
        if not self._json_fault or not (fault := self._json_fault(text)):
            return result
        if ending == "stop":
            return truncated(cause="json_schema", error=f"a stop string cut the answer, which {fault}")
        return replace(result, status="error", finish_reason=None, cause="json_schema", error=f"the answer {fault}")

    def partial(self, completion: Completion) -> RowResult:
        """Returns the text so far of a request that is still running."""
        text, reasoning, _ = self._texts(completion)
        return RowResult(status="truncated", generated_text=text, reasoning=reasoning)

    def _texts(self, completion: Completion) -> tuple[str, str, bool]:
        """Returns the answer, the thinking, and whether the thinking is still open."""
        tokens, markers, thinking = completion.tokens, self._params.markers, completion.began_thinking
        words, thoughts = [token for token in tokens if token not in self._unprinted], list[int]()
        if markers:
            tokens, words = words, []
            for token in tokens:
                was_thinking, thinking = thinking, markers.thinks_after(token, thinking)
                if token not in markers[:2]:
                    (thoughts if was_thinking else words).append(token)
        text, reasoning = map(self._tokenizer.decode, (words, thoughts))
        # Decoded alone, the first word may lose the space before it.
        if lead := self._prefix_tokens or ([] if self._params.strips else self._word):
            before, whole = map(self._tokenizer.decode, (lead, lead + words))
            text = whole[len(before) :] if whole.startswith(before) else text
        if completion.ending == "stop":
            text = text.lstrip() if thoughts or completion.began_thinking else text
            text = text[: min((text.find(stop) for stop in self._params.stop if stop in text), default=None)]
        if markers and not completion.began_thinking:
            reasoning = reasoning.removeprefix(markers.label)
        text = self._prefix + text
        return text.strip() if self._params.strips else text, reasoning.strip(), thinking
