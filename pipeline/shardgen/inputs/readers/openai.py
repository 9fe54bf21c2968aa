"""A line of an OpenAI batch file as an ordinary row."""

from typing import Any

LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
ENDPOINTS = ("/completions", "/responses")


def is_batch_request(line: dict[str, Any]) -> bool:
    return "custom_id" in line and isinstance(line.get("body"), dict)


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
