"""A line of an OpenAI batch file as an ordinary row."""

import json
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.records import RawPrompt

LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
ENDPOINTS = ("/completions", "/responses")


def is_batch_request(line: dict[str, Any]) -> bool:
    return "custom_id" in line and isinstance(line.get("body"), dict)


def endpoint_of(line: dict[str, Any]) -> str:
    url = str(line.get("url"))
    is_completion = url.endswith("/completions") and not url.endswith("/chat/completions")
    if is_completion and line["body"].get("prompt") and not line["body"].get("messages"):
        return "completions"
    return "responses" if line["body"].get("instructions") else "chat"


def as_the_endpoint_takes_it(cells: dict[str, Any], endpoint: str) -> dict[str, Any]:
    """Returns a request's fields, given those that its row's columns fill."""
    messages = json.loads(cells["messages"]) if str(cells.get("messages")).startswith("[") else None
    if endpoint == "completions":
        if messages is not None and (len(messages) != 1 or not isinstance(messages[0], str)):
            problem = "several prompts" if isinstance(messages[0], str) else "token ids"
            raise InvalidRowError("bad_value", f"the request's prompt is {problem}; give one text a line")
        prompt = messages[0] if messages else cells.get("prompt")
        return cells | {"prompt": RawPrompt(prompt) if isinstance(prompt, str) else prompt, "messages": None}
    first = messages[0] if messages and isinstance(messages[0], dict) else {}
    if endpoint == "responses" and cells.get("system") and first.get("role") in ("system", "developer"):
        # Most chat templates take only one such turn.
        parts = first["content"] if isinstance(first.get("content"), list) else [first.get("content")]
        first["content"] = [f"{cells['system']}\n\n", *parts]
        return cells | {"messages": messages, "system": None}
    return cells


def row_of_batch_request(line: dict[str, Any], unused: set[str]) -> tuple[dict[str, Any], str | None]:
    """The row, and why it cannot be answered, if so. The names of the body's other options are added to `unused`."""
    row = {"id": line["custom_id"]} | {key: line[key] for key in line if key not in ("body", "method", "url")}
    body = {key: value for key, value in line["body"].items() if value is not None}
    asked = body.pop("messages", None) or body.pop("prompt", None) or body.pop("input", None)
    row["messages" if isinstance(asked, list) else "prompt"] = asked
    if "instructions" in body:
        row["system"] = body.pop("instructions")
    if limits := [body.pop(name) for name in LIMITS if name in body]:
        row["max_new_tokens"] = limits[0]
    unused.update(body)
    if not str(url := line.get("url") or ENDPOINTS[0]).endswith(ENDPOINTS):
        return row, f"the request is for {url!s:.60}, which generates no text"
    return row, None if asked else "the request's body has no messages, prompt or input"
