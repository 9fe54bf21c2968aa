"""A request's prompt or messages as one conversation, with its media in the order the model meets it."""

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardgen.errors import InvalidRowError
from shardgen.records import Request

MEDIA_TYPES = ("image", "video")
# What OpenAI's formats call the same things.
PART_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "input_image": "image"}
PART_TYPES |= {"video_url": "video"}
ROLES = {"developer": "system"}

Shield = Callable[[list[str], bool], list[str]]  # as `ControlTokens.shield`


@dataclass
class Turn:
    role: str
    parts: list[tuple[str, Any]]  # ("text", the text), or a media type and its value
    extras: dict[str, Any] = field(default_factory=dict)  # such as tool calls, for the template


@dataclass(frozen=True)
class Conversation:
    """A request as chat turns, which the preparer gives to the chat template."""

    turns: list[Turn]

    def values(self, kind: str) -> list[Any]:
        return [value for turn in self.turns for part, value in turn.parts if part == kind]

    def shielded(self, shield: Shield) -> "Conversation":
        """With every text in it passed through `shield`."""
        turns = []
        for turn in self.turns:
            # Templates look for the thinking in an earlier answer, to leave it out.
            texts = iter(shield([value for kind, value in turn.parts if kind == "text"], turn.role == "assistant"))
            parts = [(kind, next(texts) if kind == "text" else value) for kind, value in turn.parts]
            turns.append(Turn(_shielded(turn.role, shield), parts, _shielded(turn.extras, shield)))
        return Conversation(turns)

    def messages(self, as_parts: bool) -> list[dict[str, Any]]:
        """Multimodal templates read a list of parts, and text templates a string."""

        def content(turn: Turn) -> Any:
            if as_parts:
                return [{"type": kind} | ({"text": value} if kind == "text" else {}) for kind, value in turn.parts]
            return "".join(value for _, value in turn.parts)

        return [{**turn.extras, "role": turn.role, "content": content(turn)} for turn in self.turns]


def build_conversation(request: Request, default_prompt: str | None, default_system: str | None) -> Conversation:
    spare = {"image": deque(_listed(request.image) + _listed(request.images)), "video": deque(_listed(request.video))}
    if messages := _parsed(request.messages):
        turns = [_turn(message, spare) for message in messages]
    else:
        prompt = _text(request.prompt, "prompt")
        turns = [Turn("user", [("text", prompt if prompt.strip() else default_prompt or "")])]
        if not prompt.strip() and not default_prompt:
            raise InvalidRowError("missing_value", "the prompt is blank or missing; fill it in, or set --prompt")

    first_user = next((turn for turn in turns if turn.role == "user"), None)
    if first_user is None or turns[-1].role == "assistant":
        raise InvalidRowError("bad_messages", "messages must have a user turn, and must not end with the assistant's")
    first_user.parts[:0] = [(kind, value) for kind in MEDIA_TYPES for value in spare[kind]]
    if all(kind == "text" and not value.strip() for kind, value in turns[-1].parts):
        raise InvalidRowError("missing_value", "the last of the messages is blank")

    system = _text(request.system, "system text")
    system = system if system.strip() else default_system or ""
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", [("text", system)]))
    return Conversation(turns)


def _shielded(value: Any, shield: Shield) -> Any:
    if isinstance(value, Mapping):
        return {_shielded(key, shield): _shielded(inner, shield) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_shielded(inner, shield) for inner in value]
    return shield([value], False)[0] if isinstance(value, str) else value


def _listed(media: Any) -> list[Any]:
    if media is None:
        return []
    if isinstance(media, str) and media.startswith(("[", "{")):  # JSON in a cell, unless it is a file's name
        with suppress(ValueError):
            media = json.loads(media)
    return list(media) if isinstance(media, list | tuple) else [media]


def _text(value: Any, noun: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str | bytes):
        raise InvalidRowError("bad_value", f"the {noun} must be text, not {type(value).__name__}")
    try:
        if isinstance(value, bytes):
            return value.decode()
        value.encode()
        return value
    except UnicodeError:
        raise InvalidRowError("bad_value", f"the {noun} is not valid UTF-8") from None


def _parsed(messages: Any) -> Sequence[Any]:
    if isinstance(messages, str | bytes):
        try:
            messages = json.loads(messages) if messages.strip() else None
        except (ValueError, RecursionError) as error:
            raise InvalidRowError("bad_messages", f"messages is text, but not JSON: {error}") from None
    if not isinstance(messages, list | tuple | None):
        raise InvalidRowError("bad_messages", f"messages must be a list, not {type(messages).__name__}")
    return messages or ()


def _turn(message: Any, spare: dict[str, deque[Any]]) -> Turn:
    if not isinstance(message, Mapping) or not message.get("role") or not {"content", "tool_calls"} & set(message):
        raise InvalidRowError("bad_messages", "each of the messages needs a role and a content")
    role, content = _text(message["role"], "role of a message").strip().lower(), message.get("content")
    parts = [_part(part, spare) for part in (content if isinstance(content, list | tuple) else [content])]
    # Parquet gives every struct all of the column's fields, with null in the unused ones.
    extras = {key: value for key, value in message.items() if value is not None and key not in ("role", "content")}
    return Turn(ROLES.get(role, role), parts, extras)


def _part(part: Any, spare: dict[str, deque[Any]]) -> tuple[str, Any]:
    if not isinstance(part, Mapping):
        return "text", _text(part, "content of a message")
    kind = _text(part.get("type"), "type of a message part")
    kind = PART_TYPES.get(kind, kind)
    if kind == "text":
        return "text", _text(part.get("text"), "content of a message")
    if kind not in MEDIA_TYPES:
        raise InvalidRowError("bad_messages", f"a message part's type must be text, image or video, not {kind[:40]!r}")
    for key in (kind, f"{kind}_url", "bytes", "path", "url"):
        value = part.get(key)
        if isinstance(value, Mapping) and "url" in value:
            value = value["url"]
        if value is not None:
            return kind, {"bytes": value} if key == "bytes" else value
    if not spare[kind]:
        raise InvalidRowError("bad_messages", f"messages has more {kind} parts than the row has {kind}s")
    return kind, spare[kind].popleft()
