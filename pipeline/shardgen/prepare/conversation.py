"""A request's prompt or messages as one conversation, with its media in the order the model meets it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from shardgen.errors import InvalidRowError, row_guard
from shardgen.prepare.parts import TIMES, MediaPart, media_part
from shardgen.records import MEDIA_FIELDS, Request, from_json, is_missing, media_values

MEDIA_TYPES = ("image", "video")
# What OpenAI's formats call the same things.
PART_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "input_image": "image"}
PART_TYPES |= {"video_url": "video"}
ROLES = {"developer": "system"}
STILLS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
PLACEHOLDER = re.compile("<(image|video)>")  # as in LLaVA's and ShareGPT's data

Shield = Callable[[list[str], bool], list[str]]  # as `ControlTokens.shield`


@dataclass
class Turn:
    role: str
    parts: list[str | MediaPart]
    extras: dict[str, Any] = field(default_factory=dict)  # such as tool calls, for the template

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]


@dataclass(frozen=True)
class Conversation:
    """A request as chat turns, which the preparer gives to the chat template."""

    turns: list[Turn]
    remarks: Sequence[str] = ()  # about what the row says and the model will not get

    @property
    def texts(self) -> list[str]:
        return [text for turn in self.turns for text in turn.texts]

    def media(self, kind: str | None = None) -> list[MediaPart]:
        parts = (part for turn in self.turns for part in turn.parts if isinstance(part, MediaPart))
        return [part for part in parts if kind in (None, part.kind)]

    def shielded(self, shield: Shield) -> "Conversation":
        """With every text in it passed through `shield`."""
        turns = []
        for turn in self.turns:
            # Templates look for the thinking in an earlier answer, to leave it out.
            texts = iter(shield(turn.texts, turn.role == "assistant"))
            parts = [next(texts) if isinstance(part, str) else part for part in turn.parts]
            turns.append(Turn(_shielded(turn.role, shield), parts, _shielded(turn.extras, shield)))
        return Conversation(turns)

    def left_out_of(self, rendered: str, template: str) -> Iterator[str]:
        """Remarks on what a chat template has passed over. It may rewrite earlier answers and tools' results."""
        for turn in self.turns:
            if turn.role not in ("assistant", "tool") and any(text.strip() not in rendered for text in turn.texts):
                yield f"the model's chat template leaves out or changes the text of a {turn.role:.40} message"
            for key, value in turn.extras.items():
                is_named = re.search(rf"""[.'"]{re.escape(str(key))}\b""", template)
                if not is_named or (isinstance(value, str) and value.strip() not in rendered):
                    yield f"a message has the key {key!s:.40}, which the model's chat template does not use"


def build_conversation(
    request: Request, default_prompt: str | None, default_system: str | None, fill_placeholders: bool | None = None
) -> Conversation:
    """Raises only InvalidRowError, whatever the request holds.

    A placeholder in the text gets its media if `fill_placeholders`, and a remark if that is False.
    """
    with row_guard("bad_value", "the row cannot be read as a request"):
        return _Builder(request, fill_placeholders).build(default_prompt, default_system)


class _Builder:
    def __init__(self, request: Request, fill_placeholders: bool | None) -> None:
        self._request, self._fills_placeholders = request, fill_placeholders
        self._remarks: list[str] = []
        self._stretch = _other_keys({name: getattr(request, name) for name in TIMES})
        self._has_clips = False
        # The values of the row's media columns that have no place in the conversation yet, by their position.
        self._spare = {
            "image": dict(enumerate(media_values(request.image) + media_values(request.images))),
            "video": dict(enumerate(_clips(request.video) + media_values(request.videos))),
        }

    def build(self, default_prompt: str | None, default_system: str | None) -> Conversation:
        request = self._request
        if messages := _parsed(request.messages):
            turns = list(map(self._turn, messages))
            if not is_missing(request.prompt) and str(request.prompt).strip():
                self._remarks.append("a row has both prompt and messages, and its prompt is not used")
        else:
            prompt = _text(request.prompt, "prompt")
            turns = [Turn("user", [prompt if prompt.strip() else default_prompt or ""])]
            if not prompt.strip() and not default_prompt:
                raise InvalidRowError("missing_value", "the prompt is blank or missing; fill it in, or set --prompt")

        first_user = next((turn for turn in turns if turn.role == "user"), None)
        if first_user is None or turns[-1].role == "assistant":
            raise InvalidRowError(
                "bad_messages", "messages must have a user turn, and must not end with the assistant's"
            )
        if self._fills_placeholders is not None:
            self._place_media([turn for turn in turns if turn.role != "assistant"])
        if any(self._spare.values()):
            first_user.parts[:0] = [self._take(kind) for kind in MEDIA_TYPES for _ in range(len(self._spare[kind]))]
        if all(isinstance(part, str) and not part.strip() for part in turns[-1].parts):
            raise InvalidRowError("missing_value", "the last of the messages is blank")

        if self._stretch and not self._has_clips:
            self._remarks.append(f"a row has a {next(iter(self._stretch))} but no clip, so that is not used")
        system = _text(request.system, "system text")
        if turns[0].role != "system":
            if system := system if system.strip() else default_system or "":
                turns.insert(0, Turn("system", [system]))
        elif system.strip() and system != "".join(turns[0].texts):
            self._remarks.append("a row's messages start with a system turn, so its system column is not used")
        return Conversation(turns, self._remarks)

    def _place_media(self, turns: list[Turn]) -> None:
        found = [kind for turn in turns for text in turn.texts for kind in PLACEHOLDER.findall(text)]
        if not found:
            return
        in_parts = {part.kind for turn in turns for part in turn.parts if isinstance(part, MediaPart)}
        kinds = [kind for kind in MEDIA_TYPES if kind in found and (self._spare[kind] or kind not in in_parts)]
        for kind in kinds:
            if not self._fills_placeholders and not self._spare[kind]:
                self._remarks.append(f"a row has <{kind}> in its text, but no {kind}")
            elif not self._fills_placeholders:
                self._remarks.append(
                    f"a row has <{kind}> in its text, which stays text while its {kind}s go first; "
                    "--media-placeholders puts each in its place"
                )
            elif (wanted := found.count(kind)) != (given := len(self._spare[kind])):
                raise InvalidRowError(
                    "bad_messages", f"the row's text has {wanted} <{kind}>, and its {kind}s are {given}"
                )
        if self._fills_placeholders and kinds:
            pattern = re.compile(f"<({'|'.join(kinds)})>")
            for turn in turns:
                turn.parts = [piece for part in turn.parts for piece in self._split(part, pattern)]

    def _split(self, part: str | MediaPart, pattern: re.Pattern[str]) -> list[str | MediaPart]:
        if not isinstance(part, str):
            return [part]
        return [self._take(piece) if index % 2 else piece for index, piece in enumerate(pattern.split(part)) if piece]

    def _turn(self, message: Any) -> Turn:
        if not isinstance(message, Mapping) or not message.get("role") or not {"content", "tool_calls"} & set(message):
            raise InvalidRowError("bad_messages", "each of the messages needs a role and a content")
        role, content = _text(message["role"], "role of a message").strip().lower(), message.get("content")
        parts = list(map(self._part, content if isinstance(content, list | tuple) else [content]))
        extras = _other_keys(message, "role", "content", *["type"] * (message.get("type") == "message"))
        for key in extras.keys() & {*MEDIA_FIELDS, "audio"}:
            raise InvalidRowError("bad_messages", f"a message has the key {key}; give media as parts of its content")
        if "tool_calls" in extras:
            extras["tool_calls"] = list(map(_with_parsed_arguments, extras["tool_calls"]))
        return Turn(ROLES.get(role, role), parts, extras)

    def _part(self, part: Any) -> str | MediaPart:
        if not isinstance(part, Mapping):
            return _text(part, "content of a message")
        kind = _text(part.get("type"), "type of a message part")
        kind = PART_TYPES.get(kind, kind)
        if kind == "text":
            self._note_unused(kind, list(_other_keys(part, "type", "text")))
            return _text(part.get("text"), "content of a message")
        if kind not in MEDIA_TYPES:
            raise InvalidRowError(
                "bad_messages", f"a message part's type must be text, image or video, not {kind[:40]!r}"
            )
        for key in (kind, f"{kind}_url", "bytes", "path", "url"):
            if not is_missing(value := part.get(key)):
                keys = _other_keys(part, "type", key, *["path"] * (key == "bytes"))
                return self._media(kind, {"bytes": value} if key == "bytes" else value, keys)
        return self._take(kind, _other_keys(part, "type"))

    def _take(self, kind: str, keys: Mapping[str, Any] | None = None) -> MediaPart:
        """The next value of the row's media columns, or the one that the part's `index` names."""
        spare, others = self._spare[kind], dict(keys or {})
        if not spare:
            raise InvalidRowError("bad_messages", f"messages has more {kind} parts than the row has {kind}s")
        index = others.pop("index") if others.get("index") in spare else next(iter(spare))
        return self._media(kind, spare.pop(index), others)

    def _media(self, kind: str, value: Any, keys: Mapping[str, Any]) -> MediaPart:
        part, unused = media_part(kind, value, keys, self._stretch if kind == "video" else {})
        self._has_clips |= kind == "video"
        self._note_unused(kind, unused)
        return part

    def _note_unused(self, kind: str, keys: Sequence[str]) -> None:
        self._remarks += [f"a row's {kind} part has the key {key!s:.40}, which is not used" for key in keys]


def _clips(cell: Any) -> list[Any]:
    """In the column for one video, a list of pictures is its frames."""
    values = media_values(cell)
    is_frames = len(values) > 1 and all(
        isinstance(value, Image) or (isinstance(value, str) and value.lower().endswith(STILLS)) for value in values
    )
    return [values] if is_frames else values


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


def _shielded(value: Any, shield: Shield) -> Any:
    if isinstance(value, Mapping):
        return {_shielded(key, shield): _shielded(inner, shield) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_shielded(inner, shield) for inner in value]
    return shield([value], False)[0] if isinstance(value, str) else value


def _text(value: Any, noun: str) -> str:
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
