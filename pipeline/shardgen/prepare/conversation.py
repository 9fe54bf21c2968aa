"""A request's prompt or messages as one conversation, with its media in the order the model meets it."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image

from shardgen.errors import InvalidRowError, row_guard
from shardgen.prepare.parts import TIMES, MediaPart, media_part
from shardgen.records import ANSWER_ROLES, MEDIA_FIELDS, FilledTemplate, Request, from_json, is_missing, media_values
from shardgen.signatures import kind_of_bytes

MEDIA_TYPES = ("image", "video")
# What OpenAI's formats call the same things.
PART_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "input_image": "image"}
PART_TYPES |= {"video_url": "video"}
ROLES = {"developer": "system", "human": "user", "observation": "tool"} | dict.fromkeys(ANSWER_ROLES, "assistant")
LAST_ROLES = ("user", "assistant", "system", "tool", "function", "ipython")
# Keys of a message or a part that say nothing to a model: notes for a trainer or a server, and earlier thinking,
# which templates leave out on purpose.
NOTES = (
    *("id", "uuid", "status", "metadata", "annotations", "logprobs", "cache_control", "timestamp", "tool_call_id"),
    *("weight", "loss", "loss_mask", "mask", "train", "reasoning", "reasoning_content", "thinking"),
)
TRIAL_TEXT = "Trial7391"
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
    goes_on: bool = False  # whether the model continues the last turn, which is its own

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
        return replace(self, turns=turns)

    def require_rendered(self, rendered: str, render: Callable[["Conversation"], str], template: str) -> None:
        """Raises if the chat template drops a part of it. To rewrite one, as by quoting, is the template's right."""
        for index, turn in enumerate(self.turns):
            for subject, changed in _suspects(turn, rendered, template):
                turns = [*self.turns[:index], changed or turn, *self.turns[index + 1 :]]
                if changed is None or TRIAL_TEXT.lower() not in render(replace(self, turns=turns)).lower():
                    raise InvalidRowError("bad_messages", f"the model's chat template leaves out {subject}")


def _suspects(turn: Turn, rendered: str, template: str) -> Iterator[tuple[str, Turn | None]]:
    """What is not in the prompt as it was written, each with the turn that has a trial text in its place."""
    if any(text.strip() not in rendered for text in turn.texts):
        parts = [TRIAL_TEXT if isinstance(part, str) else part for part in turn.parts]
        yield f"the text of a {turn.role:.40} message", replace(turn, parts=parts)
    for key, value in turn.extras.items():
        subject = f"the {key!s:.40} of a {turn.role:.40} message; --ignore-option {key!s:.40} allows that"
        if key in NOTES or (key, turn.role) == ("name", "tool"):
            continue
        if isinstance(value, str):
            yield subject, replace(turn, extras=turn.extras | {key: TRIAL_TEXT})
        elif not re.search(rf"""[.'"]{re.escape(str(key))}\b""", template):
            yield subject, None


def build_conversation(
    request: Request,
    default_prompt: str | None,
    default_system: str | None,
    fill_placeholders: bool | None = False,
    ignored: Collection[str] | None = None,
) -> Conversation:
    """Raises only InvalidRowError, whatever the request holds.

    `fill_placeholders` is the setting `media_placeholders`. `ignored` are the keys that are no part of the request.
    Without them no key is refused, which suits a caller that only looks for the media.
    """
    with row_guard("bad_value", "the row cannot be read as a request"):
        return _Builder(request, fill_placeholders, ignored).build(default_prompt, default_system)


class _Builder:
    def __init__(self, request: Request, fill_placeholders: bool | None, ignored: Collection[str] | None) -> None:
        self._request, self._fills_placeholders, self._ignored = request, fill_placeholders, ignored
        self._stretch = _other_keys({name: getattr(request, name) for name in TIMES})
        self._has_clips = False
        # The values of the row's media columns that have no place in the conversation yet, by their position.
        self._spare = {
            "image": dict(enumerate(media_values(request.image) + media_values(request.images))),
            "video": dict(enumerate(_clips(request.video) + media_values(request.videos))),
        }

    def build(self, default_prompt: str | None, default_system: str | None) -> Conversation:
        request, goes_on = self._request, bool(self._request.continue_final_message)
        prompt = _text(request.prompt, "prompt")
        if isinstance(prompt, FilledTemplate):  # it takes the place of the messages' text
            turns = [Turn("user", [*self._media_of_messages(), prompt if prompt.strip() else ""])]
        elif messages := _parsed(request.messages):
            turns = list(map(self._turn, messages))
            if prompt.strip() and not any(prompt.strip() in "".join(turn.texts) for turn in turns):
                raise InvalidRowError("bad_messages", "the row has both messages and another prompt; give only one")
        else:
            turns = [Turn("user", [prompt if prompt.strip() else default_prompt or ""])]
            if not prompt.strip() and not default_prompt:
                raise InvalidRowError("missing_value", "the prompt is blank or missing; fill it in, or set --prompt")

        first_user = next((turn for turn in turns if turn.role == "user"), None)
        if first_user is None or (turns[-1].role == "assistant") != goes_on:
            problem = "messages must have a user turn, and end with the assistant's only under continue_final_message"
            raise InvalidRowError("bad_messages", problem)
        if turns[-1].role not in LAST_ROLES:  # it may be a reference answer
            problem = f"the last of the messages has the role {turns[-1].role:.40}; call it user or assistant"
            raise InvalidRowError("bad_messages", problem)
        if self._fills_placeholders is not False:
            self._place_media([turn for turn in turns if turn.role != "assistant"])
        if any(self._spare.values()):
            first_user.parts[:0] = [self._take(kind) for kind in MEDIA_TYPES for _ in range(len(self._spare[kind]))]
        if all(isinstance(part, str) and not part.strip() for part in turns[-1].parts):
            raise InvalidRowError("missing_value", "the last of the messages is blank")

        if self._stretch and not self._has_clips:
            raise InvalidRowError("missing_value", f"the row has a {next(iter(self._stretch))}, but no clip")
        system = _text(request.system, "system text")
        if turns[0].role != "system":
            if system := system if system.strip() else default_system or "":
                turns.insert(0, Turn("system", [system]))
        elif system.strip() and system.strip() != "".join(turns[0].texts).strip():
            raise InvalidRowError("bad_messages", "the row has a system text, and its messages start with another")
        return Conversation(turns, goes_on)

    def _media_of_messages(self) -> list[MediaPart]:
        try:
            messages = _parsed(self._request.messages)
        except InvalidRowError:  # then the column is plain data
            return []
        contents = (one.get("content", one.get("value")) for one in messages if isinstance(one, Mapping))
        parts = (self._part(part) for content in contents if isinstance(content, list | tuple) for part in content)
        return [part for part in parts if isinstance(part, MediaPart)]

    def _place_media(self, turns: list[Turn]) -> None:
        """Gives each placeholder its media. By default, one for a kind of media that the row lacks is text."""
        pieces = {id(text): self._split(text) for turn in turns for text in turn.texts if "<" in text}
        found = [kind for turn in turns for text in turn.texts for kind in pieces.get(id(text), [])[1::2]]
        if self._spare["video"] and not self._spare["image"] and set(found) == {"image"}:  # as in LLaVA-Video's data
            found = ["video"] * len(found)
            for split in pieces.values():
                split[1::2] = ["video"] * (len(split) // 2)
        in_parts = {part.kind for turn in turns for part in turn.parts if isinstance(part, MediaPart)}
        # Data sets put a placeholder at either end of a text, so there it stands for media that is missing.
        at_ends = {own[at] for own in pieces.values() for at, end in ((1, 0), (-2, -1)) if own[1:] and not own[end]}
        has_media = bool(in_parts) or any(self._spare.values())
        wanted = {kind for kind in MEDIA_TYPES if self._fills_placeholders or (kind in at_ends and not has_media)}
        kinds = [kind for kind in MEDIA_TYPES if kind in found and (self._spare[kind] or kind in wanted - in_parts)]
        for kind in kinds:
            if (marks := found.count(kind)) != (given := len(self._spare[kind])):
                problem = f"the row's text has {marks} <{kind}>, and its {kind}s are {given}"
                raise InvalidRowError("bad_messages", f"{problem}; --no-media-placeholders keeps such marks as text")
        for turn in turns if kinds else ():
            turn.parts = [one for part in turn.parts for one in self._filled(pieces.get(id(part), [part]), kinds)]

    def _split(self, text: str) -> list[str]:
        """Texts and the kinds of the placeholders between them, by turns. By default a template's values are text."""
        if self._fills_placeholders or not isinstance(text, FilledTemplate):
            return PLACEHOLDER.split(text)
        split = [""]
        for index, piece in enumerate(text.pieces):
            first, *rest = [piece] if index % 2 else PLACEHOLDER.split(piece)
            split[-1:] = [split[-1] + first, *rest]
        return split

    def _filled(self, pieces: Sequence[Any], kinds: Collection[str]) -> list[str | MediaPart]:
        parts = [pieces[0]]
        for kind, text in zip(pieces[1::2], pieces[2::2], strict=True):
            parts[-1:] = [parts[-1], self._take(kind), text] if kind in kinds else [f"{parts[-1]}<{kind}>{text}"]
        return [part for part in parts if part]

    def _turn(self, message: Any) -> Turn:
        if isinstance(message, Mapping) and "role" not in message:  # as LLaVA and ShareGPT name them
            message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        if not isinstance(message, Mapping) or not message.get("role") or not {"content", "tool_calls"} & set(message):
            raise InvalidRowError("bad_messages", "each of the messages needs a role and a content")
        role, content = _text(message["role"], "role of a message").strip().lower(), message.get("content")
        parts = list(map(self._part, content if isinstance(content, list | tuple) else [content]))
        extras = _other_keys(message, "role", "content", *self._ignored or ())
        if extras.get("type") == "message":
            del extras["type"]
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
            self._refuse_unused(kind, list(_other_keys(part, "type", "text")))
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
        self._refuse_unused(kind, unused)
        return part

    def _refuse_unused(self, kind: str, keys: Sequence[str]) -> None:
        for key in keys:
            if self._ignored is not None and key not in NOTES and key not in self._ignored:
                problem = f"the {key!s:.40} of a part of type {kind} is not supported"
                raise InvalidRowError("option_unsupported", f"{problem}; --ignore-option {key!s:.40} goes without it")


def _clips(cell: Any) -> list[Any]:
    """In the column for one video, a list of pictures is its frames."""
    values = media_values(cell)
    is_frames = len(values) > 1 and all(
        isinstance(value, Image)
        or (isinstance(value, str) and value.lower().endswith(STILLS))
        or (isinstance(value, bytes) and kind_of_bytes(value) == "image" and not value.startswith(b"GIF"))
        for value in values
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
