"""A line of an OpenAI batch file as an ordinary row."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.migration import DIGESTED_OPTIONS, NEUTRAL
from shardgen.types.cells import is_missing
from shardgen.types.params import REQUEST_OPTIONS

LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
ENDPOINTS = ("/completions", "/responses")
# With these values, an option asks for nothing that a job does not do anyway.
USUAL: dict[str, list[Any]] = {
    **{name: [False] for name in ("ignore_eos", "use_beam_search", "include_stop_str_in_output", "background")},
    **{name: [[], {}, ""] for name in ("tools", "functions", "logit_bias", "stop_token_ids", "bad_words", "suffix")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "best_of": [1],
    "length_penalty": [1],
    "min_tokens": [0],
    "modalities": [["text"]],
    "include": [[]],
    "truncation": ["disabled"],
    "reasoning_effort": ["none"],
    "skip_special_tokens": [False],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
}
# These route, label or bill a request, and change no answer. The job's model answers every line.
BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "stream", "stream_options", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "priority", "request_id", "cache_salt"),
    "guided_decoding_backend",
)
# vLLM's earlier names for the keys of `structured_outputs`.
GUIDED = {"guided_json": "json", "guided_choice": "choice", "guided_regex": "regex"}


def is_batch_request(line: dict[str, Any]) -> bool:
    return "custom_id" in line and isinstance(line.get("body"), dict)


def endpoint_of(line: dict[str, Any]) -> str:
    url = str(line.get("url"))
    is_completion = url.endswith("/completions") and not url.endswith("/chat/completions")
    if is_completion and line["body"].get("prompt") and not line["body"].get("messages"):
        return "completions"
    return "responses" if url.endswith("/responses") or line["body"].get("instructions") else "chat"


def as_the_endpoint_takes_it(cells: dict[str, Any], endpoint: str) -> dict[str, Any]:
    """Returns a request's fields, given those that its row's columns fill."""
    messages = json.loads(cells["messages"]) if str(cells.get("messages")).startswith("[") else None
    if endpoint == "completions":
        if messages is not None and (len(messages) != 1 or not isinstance(messages[0], str)):
            problem = "several prompts" if isinstance(messages[0], str) else "token ids"
            raise InvalidRowError("bad_value", f"the request's prompt is {problem}; give one text a line")
        prompt = messages[0] if messages else cells.get("prompt")
        return cells | {"prompt": prompt, "messages": None, "is_completion": True}
    first = messages[0] if messages and isinstance(messages[0], dict) else {}
    if endpoint == "responses" and cells.get("system") and first.get("role") in ("system", "developer"):
        # Most chat templates take only one such turn.
        parts = first["content"] if isinstance(first.get("content"), list) else [first.get("content")]
        first["content"] = [f"{cells['system']}\n\n", *parts]
        return cells | {"messages": messages, "system": None}
    return cells


def options_asked(body: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """Returns fields of a `Request`. Raises for an option that is not built."""
    others = {key: value for key, value in body.items() if key not in ignored and value not in USUAL.get(key, ())}
    outputs = others.pop("structured_outputs", {})
    guided = {key: others.pop(name) for name, key in GUIDED.items() if name in others}
    options = {name: others.pop(name) for name in REQUEST_OPTIONS if name in others}
    if outputs and guided:
        raise InvalidRowError("bad_value", "the request has both structured_outputs and a guided option; give one")
    if outputs or guided:
        options["structured_outputs"] = outputs or guided
    if others.get("continue_final_message") is True:
        options["continue_final_message"] = others.pop("continue_final_message")
        others.pop("add_generation_prompt", None)
    if others:
        flags = " ".join(f"--ignore-option {name:.40}" for name in others)
        problem = f"the request has options that are not supported; to answer it without them, add {flags}"
        raise InvalidRowError("option_unsupported", problem)
    return options


def option_names(options: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    """Those of REQUEST_OPTIONS that a request may come to have."""
    is_guided = others.keys() & {"structured_outputs", *GUIDED}
    return ["temperature", *options, *(others.keys() & REQUEST_OPTIONS), *(["structured_outputs"] if is_guided else [])]


def row_of_batch_request(line: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], str | None]:
    """The row, its options, what else its body asks for, and why it cannot be answered, if so."""
    row = {"id": line["custom_id"]} | {key: line[key] for key in line if key not in ("body", "method", "url")}
    body = {key: value for key, value in line["body"].items() if value is not None}
    asked = body.pop("messages", None) or body.pop("prompt", None) or body.pop("input", None)
    row["messages" if isinstance(asked, list) else "prompt"] = asked
    if "instructions" in body:
        row["system"] = body.pop("instructions")
    if limits := [body.pop(name) for name in LIMITS if name in body]:
        row["max_new_tokens"] = limits[0]
    options = _take_options(body)
    others = {key: value for key, value in sorted(body.items()) if key not in BOOKKEEPING}
    if not str(url := line.get("url") or ENDPOINTS[0]).endswith(ENDPOINTS):
        return row, {}, {}, f"the request is for {url!s:.60}, which generates no text"
    return row, options, others, None if asked else "the request's body has no messages, prompt or input"


def _take_options(body: dict[str, Any]) -> dict[str, Any]:
    """Removes them from the body, and returns them as a `Request` takes them. Their values are checked later."""
    if type(top := body.get("logprobs")) is int:  # as /v1/completions has it
        body |= {"logprobs": True, "top_logprobs": top}
    if isinstance(body.get("text"), dict):  # as /v1/responses has it
        own = body.pop("text").items()
        body |= {"response_format" if key == "format" else f"text.{key}": value for key, value in own}
    if type(seed := body.get("seed")) is int:
        body["seed"] = seed % 2**63
    if body.get("top_k") == -1:  # vLLM's way to keep all
        body["top_k"] = 0
    for name in [name for name, value in body.items() if is_missing(value) or NEUTRAL.get(name) == value]:
        del body[name]
    if body.get("logprobs") is False:
        del body["logprobs"]
    return {name: body.pop(name) for name in DIGESTED_OPTIONS if name in body}
