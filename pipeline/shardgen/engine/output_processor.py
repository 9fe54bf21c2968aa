"""From a row's tokens to its status. Only a row that ended by itself, with text, is `ok`."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

from shardgen.engine.token_texts import TokenTexts
from shardgen.types.answer import FAILED, Answer, Sample, Verdict
from shardgen.types.prepared import Completion, SamplingParams, ThinkingMarkers

# Qwen's and Gemma's.
THINKING_MARKERS = (("<think>", "</think>", ""), ("<|channel>", "<channel|>", "thought"))
# Qwen3-ASR names the language before this token, and writes the transcript after it.
TRANSCRIPT_MARKER = "<asr_text>"
# With less of the model's probability than this, the likeliest choice says little about what the model would answer.
MIN_CHOICE_MASS = 0.01


def thinking_markers(tokenizer: Any) -> ThinkingMarkers | None:
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    known = (markers for markers in THINKING_MARKERS if markers[0] in added and markers[1] in added)
    return next((ThinkingMarkers(added[opening], added[closing], label) for opening, closing, label in known), None)


class OutputProcessor:
    """Decodes what an engine made of a request, and gives each sample a status."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._token_texts = tokenizer, TokenTexts(tokenizer)
        self._encoded = lru_cache(maxsize=256)(partial(tokenizer.encode, add_special_tokens=False))
        # Other special tokens are the model's words, such as the places on a page that an OCR model gives.
        self._unprinted = {*end_tokens, tokenizer.pad_token_id} & set(tokenizer.added_tokens_decoder)
        self._transcribes = any(one.content == TRANSCRIPT_MARKER for one in tokenizer.added_tokens_decoder.values())

    def __call__(self, branches: Sequence[Completion], params: SamplingParams) -> Answer:
        """`branches` are all of one request's, in any order."""
        branches = sorted(branches, key=attrgetter("branch"))
        completions = [params.choices.likeliest(branches)] if params.choices else branches
        first = completions[0]
        samples = [self._sample(completion, params) for completion in completions]
        return Answer(samples, first.prompt_tokens, first.choice_probs, first.choice_mass)

    def partial(self, completion: Completion, params: SamplingParams) -> Sample:
        """Returns the text so far of a sequence that is still running."""
        text, reasoning, _ = self._texts(completion, params)
        return Sample("truncated", text=text, reasoning=reasoning)

    def _sample(self, completion: Completion, params: SamplingParams) -> Sample:
        text, reasoning, still_thinking = self._texts(completion, params)
        if params.choices and (probs := completion.choice_probs):
            text = (params.prefix + params.choices.texts[probs.index(max(probs))]).strip()
        verdict, tokens = _verdict(completion, params, text, still_thinking), completion.tokens
        if not tokens:
            return Sample(*verdict)
        ending = None if verdict.status in FAILED else completion.ending
        sample = Sample(*verdict, text, reasoning or None, ending, len(tokens), list(tokens))
        if (top := params.logprobs_top) is None:
            return sample
        logprobs = [row[0] for row in completion.logprobs]
        return sample._replace(
            logprob=sum(logprobs),
            tokens=[self._token_texts[token] for token in tokens],
            token_logprobs=logprobs,
            top_logprobs=self._token_texts.top_logprobs(completion.logprobs, top) if top else None,
        )

    def _texts(self, completion: Completion, params: SamplingParams) -> tuple[str, str, bool]:
        """Returns the answer, the thinking, and whether the thinking is still open."""
        tokens, markers, thinking = completion.tokens, params.markers, completion.began_thinking
        words, thoughts = [token for token in tokens if token not in self._unprinted], list[int]()
        if markers:
            tokens, words = words, []
            for token in tokens:
                was_thinking, thinking = thinking, markers.thinks_after(token, thinking)
                if token not in markers[:2]:
                    (thoughts if was_thinking else words).append(token)
        text, reasoning = self._tokenizer.decode(words), self._tokenizer.decode(thoughts) if thoughts else ""
        # Decoded alone, the first word may lose the space before it.
        if params.prefix or not params.strips:
            lead = self._encoded(params.prefix or "a")
            before, whole = map(self._tokenizer.decode, (lead, lead + words))
            text = whole[len(before) :] if whole.startswith(before) else text
        if completion.ending == "stop":
            text = text.lstrip() if thoughts or completion.began_thinking else text
            text = text[: min((text.find(stop) for stop in params.stop if stop in text), default=None)]
        if markers and not completion.began_thinking:
            reasoning = reasoning.removeprefix(markers.label)
        text = params.prefix + text
        if self._transcribes and TRANSCRIPT_MARKER in text:
            reasoning, _, text = text.partition(TRANSCRIPT_MARKER)
        return text.strip() if params.strips else text, reasoning.strip(), thinking


def _verdict(completion: Completion, params: SamplingParams, text: str, still_thinking: bool) -> Verdict:
    if failure := completion.failure:
        return Verdict(failure.status, *failure)
    if (mass := completion.choice_mass) is not None:
        error = f"the model gives all choices together a probability of {mass:.2g}; ask for them in the prompt"
        return Verdict("ok") if mass >= MIN_CHOICE_MASS else Verdict("empty", "no_choice", error)
    if completion.ending == "loop":
        return Verdict("truncated", "loop", "the answer repeats itself; try --repetition-penalty, or another prompt")
    if completion.ending == "length":
        problem = "still thinking after" if still_thinking else "no end token within"
        return Verdict("truncated", "token_limit", f"{problem} {len(completion.tokens)} tokens; raise max_new_tokens")
    if still_thinking:
        return Verdict("truncated", "unclosed_thinking", "the model ended without closing its thinking")
    if text.strip() in ("", params.prefix.strip()):
        return Verdict("empty", "empty_answer", "the model ended its answer without any text; try another prompt")
    if not (params.fault and (fault := params.fault(text))):
        return Verdict("ok")
    if completion.ending == "stop":
        return Verdict("truncated", "json_schema", f"a stop string cut the answer, which {fault}")
    return Verdict("error", "json_schema", f"the answer {fault}")
