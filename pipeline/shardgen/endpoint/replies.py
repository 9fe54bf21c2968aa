"""From a server's reply to a sample with its status."""

from collections.abc import Callable, Mapping
from typing import Any

from shardgen.errors import BadJobError, one_line
from shardgen.types.answer import Sample, Verdict, token_text
from shardgen.types.params import RequestParams

# A server without a parser for its model leaves these in the text. Some templates write the first themselves.
THINKING_OPENS, THINKING_CLOSES = "<think>", "</think>"


def sample_of(
    reply: Mapping[str, Any], params: RequestParams, fault: Callable[[str], str | None] | None
) -> tuple[Sample, int]:
    """Also returns the prompt's tokens. Raises LookupError, TypeError or the like for JSON that is no answer."""
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = {"content": choice["text"]} if params.raw else choice["message"]
    prompt_tokens, tokens = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    if (refusal := message.get("refusal")) or choice["finish_reason"] == "content_filter":
        return Sample("invalid", "refused", one_line(f"the server refused it: {refusal or 'its content filter'}")), 0
    text, reasoning = (
        _text(value) for value in (message.get("content"), message.get("reasoning_content") or message.get("reasoning"))
    )
    if not (reasoning or params.raw) and (text.lstrip().startswith(THINKING_OPENS) or THINKING_CLOSES in text):
        reasoning, _, text = text.lstrip().removeprefix(THINKING_OPENS).partition(THINKING_CLOSES)
    # The protocol has one word for both ways to end. vLLM and SGLang add the string, and a few servers ignore `stop`.
    cut = min((text.find(stop) for stop in params.stop if stop in text), default=None)
    has_stopped = cut is not None or any(isinstance(choice.get(key), str) for key in ("stop_reason", "matched_stop"))
    ending = (
        "stop"
        if has_stopped
        else {"stop": "eos", "eos_token": "eos"}.get(choice["finish_reason"], choice["finish_reason"])
    )
    if ending not in ("stop", "eos", "length"):
        raise ValueError(f"its finish_reason is {ending!r:.40}")
    text = text[:cut].strip() if params.strips else text[:cut]
    sample = Sample(*_verdict(text, ending, tokens, fault), text, reasoning.strip() or None, ending, tokens)
    return (
        sample if params.logprobs_top is None else _with_logprobs(sample, choice, params.logprobs_top)
    ), prompt_tokens


def _text(value: Any) -> str:
    """JSON can hold half of a surrogate pair, and Parquet cannot."""
    return str.encode(value or "", errors="replace").decode()


def _verdict(text: str, ending: str, tokens: int, fault: Callable[[str], str | None] | None) -> Verdict:
    if ending == "length":
        return Verdict("truncated", "token_limit", f"no end token within {tokens} tokens; raise max_new_tokens")
    if not text.strip():
        return Verdict("empty", "empty_answer", "the model ended its answer without any text; try another prompt")
    if fault and (problem := fault(text)):
        return Verdict("truncated" if ending == "stop" else "error", "json_schema", f"the answer {problem}")
    return Verdict("ok")


def _with_logprobs(sample: Sample, choice: Mapping[str, Any], top: int) -> Sample:
    given = choice.get("logprobs") or {}
    places = given.get("content") or []
    for index, token in enumerate(given.get("tokens") or ()):  # as /completions has them
        others = given["top_logprobs"][index].items() if top else ()
        places.append({"token": token, "logprob": given["token_logprobs"][index]})
        places[-1]["top_logprobs"] = [{"token": other, "logprob": logprob} for other, logprob in others]
    if not places and sample.text:
        raise BadJobError("logprobs (--logprobs) cannot apply: the server does not give them")
    logprobs = [float(place["logprob"]) for place in places]
    tops = (sorted(place.get("top_logprobs") or (), key=lambda one: -one["logprob"])[:top] for place in places)
    return sample._replace(
        logprob=sum(logprobs),
        tokens=list(map(_token, places)),
        token_logprobs=logprobs,
        top_logprobs=[[{"token": _token(one), "logprob": one["logprob"]} for one in own] for own in tops]
        if top
        else None,
    )


def _token(place: Mapping[str, Any]) -> str:
    return token_text(bytes(place["bytes"])) if place.get("bytes") else _text(place["token"])
