"""A row's text and media, parsed once. Every request that is made for the row starts from this."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shardgen.errors import InvalidRowError
from shardgen.media.modalities import MEDIA_FIELDS, MODALITIES
from shardgen.media.parsing import TIMES, parse_media, values_in
from shardgen.types.cells import from_json, is_missing
from shardgen.types.conversation import ANSWER_ROLES, NOTES, Turn
from shardgen.types.media import MediaRef

ROLES = {"developer": "system", "human": "user", "observation": "tool"} | dict.fromkeys(ANSWER_ROLES, "assistant")
PART_TYPES = {"input_text": "text", "output_text": "text"}
PART_TYPES |= {other: name for name, modality in MODALITIES.items() for other in modality.part_types}


class Content(NamedTuple):
    prompt: str = ""
    system: str = ""
    turns: Sequence[Turn] = ()  # of its messages
    loose: Sequence[MediaRef] = ()  # the media of its columns that no message has a part for
    tensors: Mapping[str, Any] | None = None

    @property
    def media(self) -> list[MediaRef]:
        return [*(ref for turn in self.turns for ref in turn.media), *self.loose]

    def with_media(self, old: MediaRef, new: MediaRef) -> "Content":
        turns = [
            Turn(turn.role, [new if one is old else one for one in turn.parts], turn.extras) for turn in self.turns
        ]
        return self._replace(turns=turns, loose=[new if ref is old else ref for ref in self.loose])


def parse_content(cells: Mapping[str, Any], ignored: Collection[str] = (), only_media: bool = False) -> Content:
    """`cells` are by the field names of a `Request`. `ignored` are keys of messages that are no part of the request.

    With `only_media`, the text of the messages is left out, as a template will take its place.
    """
    has_more = any(cells.get(name) is not None for name in ("messages", *MEDIA_FIELDS, *TIMES))
    if (tensors := cells.get("tensors")) is not None:
        if has_more or cells.get("prompt") is not None or cells.get("system") is not None:
            raise InvalidRowError("bad_value", "a request made from tensors cannot also have text or media")
        if not isinstance(tensors, Mapping) or "input_ids" not in tensors:
            raise InvalidRowError("bad_value", "the request's tensors have no input_ids")
        return Content(tensors=tensors)
    prompt, system = as_text(cells.get("prompt"), "prompt"), as_text(cells.get("system"), "system text")
    if not has_more:
        return Content(prompt, system)
    parser = _Parser(cells, ignored)
    turns = parser.media_turn() if only_media else list(map(parser.turn, _parsed(cells.get("messages"))))
    content = Content(prompt, system, turns, parser.rest())
    if parser.stretch and not any(MODALITIES[ref.modality].has_times for ref in content.media):
        raise InvalidRowError("missing_value", f"the row has a {next(iter(parser.stretch))}, but no clip")
    return content


class _Parser:
    def __init__(self, cells: Mapping[str, Any], ignored: Collection[str]) -> None:
        self._cells, self._ignored = cells, ignored
        self.stretch = _other_keys({name: cells.get(name) for name in TIMES})
        # The values of the row's media columns that no part has taken yet, by their position.
        self._spare = {
            name: dict(enumerate(values_in(name, *map(cells.get, modality.columns))))
            for name, modality in MODALITIES.items()
        }

    def rest(self) -> list[MediaRef]:
        return [self._media(kind, value, {}) for kind, spare in self._spare.items() for value in spare.values()]

    def media_turn(self) -> list[Turn]:
        try:
            messages = _parsed(self._cells.get("messages"))
        except InvalidRowError:  # then the column is plain data
            return []
        contents = (one.get("content", one.get("value")) for one in messages if isinstance(one, Mapping))
        parts = (self._part(part) for content in contents if isinstance(content, list | tuple) for part in content)
        return [Turn("user", [part for part in parts if isinstance(part, MediaRef)])]

    def turn(self, message: Any) -> Turn:
        if isinstance(message, Mapping) and "role" not in message:  # as LLaVA and ShareGPT name them
            message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        if not isinstance(message, Mapping) or not message.get("role") or not {"content", "tool_calls"} & set(message):
            raise InvalidRowError("bad_messages", "each of the messages needs a role and a content")
        role, content = as_text(message["role"], "role of a message").strip().lower(), message.get("content")
        parts = list(map(self._part, content if isinstance(content, list | tuple) else [content]))
        extras = _other_keys(message, "role", "content", *self._ignored)
        if extras.get("type") == "message":
            del extras["type"]
        if key := min(extras.keys() & {*MEDIA_FIELDS}, default=None):
            raise InvalidRowError("bad_messages", f"a message has the key {key}; give media as parts of its content")
        if "tool_calls" in extras:
            extras["tool_calls"] = list(map(_with_parsed_arguments, extras["tool_calls"]))
        return Turn(ROLES.get(role, role), parts, extras)

    def _part(self, part: Any) -> str | MediaRef:
        if not isinstance(part, Mapping):
            return as_text(part, "content of a message")
        kind = as_text(part.get("type"), "type of a message part")
        kind = PART_TYPES.get(kind, kind)
        if kind == "text":
            self._refuse_unused(kind, list(_other_keys(part, "type", "text")))
            return as_text(part.get("text"), "content of a message")
        if kind not in MODALITIES:
            raise InvalidRowError(
                "bad_messages", f"a message part's type must be one of text, {', '.join(MODALITIES)}, not {kind[:40]!r}"
            )
        for key in (kind, f"{kind}_url", f"input_{kind}", "bytes", "path", "url"):
            if not is_missing(value := part.get(key)):
                keys = _other_keys(part, "type", key, *(["path"] if key == "bytes" else []))
                return self._media(kind, {"bytes": value} if key == "bytes" else value, keys)
        return self._take(kind, _other_keys(part, "type"))

    def _take(self, kind: str, keys: Mapping[str, Any] | None = None) -> MediaRef:
        """The next value of the row's media columns, or the one that the part's `index` names."""
        spare, others = self._spare[kind], dict(keys or {})
        if not spare:
            raise InvalidRowError("bad_messages", f"messages has more {kind} parts than the row has {kind}s")
        index = others.pop("index") if others.get("index") in spare else next(iter(spare))
        return self._media(kind, spare.pop(index), others)

    def _media(self, kind: str, value: Any, keys: Mapping[str, Any]) -> MediaRef:
        if MODALITIES[kind].has_times:  # a time in the part, or beside its path, beats the row's
            inner = _other_keys(value) if isinstance(value, Mapping) else {}
            keys = {name: time for name, time in self.stretch.items() if name not in inner} | dict(keys)
        ref, unused = parse_media(kind, value, self._cells.get("folder", "."), keys)
        self._refuse_unused(kind, unused)
        return ref

    def _refuse_unused(self, kind: str, keys: Sequence[str]) -> None:
        for key in keys:
            if key not in NOTES and key not in self._ignored:
                problem = f"the {key!s:.40} of a part of type {kind} is not supported"
                raise InvalidRowError("option_unsupported", f"{problem}; --ignore-option {key!s:.40} goes without it")


def as_text(value: Any, noun: str) -> str:
    if not isinstance(value, str | bytes):
        if is_missing(value):
            return ""
        raise InvalidRowError("bad_value", f"the {noun} must be text, not {type(value).__name__}")
    try:
        if isinstance(value, bytes):
            return value.decode()
        value.encode()
        return value
    except UnicodeError:
        raise InvalidRowError("bad_value", f"the {noun} is not valid UTF-8") from None


def _other_keys(mapping: Mapping[str, Any], *known: str) -> dict[str, Any]:
    """Parquet gives every struct all of the column's fields, with nothing in the unused ones."""
    return {
        key: value
        for key, value in mapping.items()
        if key not in known and not is_missing(value) and not (isinstance(value, str | list) and not value)
    }


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format has them as JSON text, and chat templates want a mapping."""
    if not isinstance(call, Mapping):
        raise InvalidRowError("bad_messages", "tool_calls must be a list of objects")
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_parsed_arguments(call["function"])}
    if not isinstance(text := call.get("arguments"), str):
        return call
    try:
        return {**call, "arguments": from_json(text.strip() or "{}")}
    except ValueError as error:
        raise InvalidRowError("bad_messages", f"a tool call's arguments are not JSON: {error}") from None


def _parsed(messages: Any) -> Sequence[Any]:
    if isinstance(messages, str | bytes):
        try:
            messages = from_json(messages) if messages.strip() else None
        except ValueError as error:
            raise InvalidRowError("bad_messages", f"messages is text, but not JSON: {error}") from None
    if is_missing(messages):
        return ()
    if not isinstance(messages, list | tuple):
        raise InvalidRowError("bad_messages", f"messages must be a list, not {type(messages).__name__}")
    return messages
