"""From a request to the JSON bodies that a server gets: one for each sample, with the media inline."""

import base64
import hashlib
import io
import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from PIL import Image

from shardgen.errors import BadJobError, InvalidRowError, row_guard
from shardgen.media.access import MediaAccess
from shardgen.media.audio import RATE, USUAL_SECONDS
from shardgen.media.document import MAX_PAGE_PIXELS, scaled
from shardgen.media.image import fitted_size, padded
from shardgen.media.limits import MAX_CHARACTERS, MAX_PIXELS, MAX_ROW_MEDIA, require_within
from shardgen.media.modalities import MODALITIES, modality_of
from shardgen.media.modality import TOKEN_PIXELS, Fit, Size, Wanted
from shardgen.media.opening import RowMedia
from shardgen.media.parsing import as_wav
from shardgen.media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from shardgen.settings import NOT_IN_PROTOCOL, JobSpec
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.conversation import NOTES, Turn
from shardgen.types.json_schemas import closed, unwrapped
from shardgen.types.media import FileRead, MediaRef
from shardgen.types.params import GenerationParams, RequestParams
from shardgen.types.request import GenerationRequest

CHAT, COMPLETIONS = "chat/completions", "completions"
# Up to this size a picture goes as PNG. A larger one would cost ten times the bytes and the time of a JPEG.
LOSSLESS_PIXELS = 512 * 512
MAX_BODY_BYTES = 256 << 20
MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id")
Part = dict[str, Any]


class Body(NamedTuple):
    """A body in two pieces, so that the samples of a request share the large one."""

    path: str
    prompt: bytes  # JSON members, with no braces around them
    options: dict[str, Any]


class ServerRequest(NamedTuple):
    bodies: Sequence[Body]
    params: RequestParams
    reads: Sequence[FileRead] = ()

    @property
    def nbytes(self) -> int:
        return len(self.bodies[0].prompt)


class BodyMaker:
    """What `Preparation` is to a loaded model. It is safe on many threads."""

    def __init__(self, settings: JobSpec, stores: Stores) -> None:
        self.access, self._settings = MediaAccess(settings, stores, USUAL_SECONDS), settings
        self.options_of = lru_cache(256)(self._options_of)

    def prepare(self, requests: Sequence[GenerationRequest], row: RowMedia) -> list[ServerRequest | Failure]:
        refusal, encoded = self.access.conditions(row), dict[int, tuple[list[Part], list[FileRead]]]()

        def outcome(request: GenerationRequest) -> ServerRequest | Failure:
            try:
                with row_guard("bad_messages", "it cannot be written as a request"):
                    return refusal(request) or self._request(request, row, encoded)
            except InvalidRowError as error:
                return Failure.of(error)

        return list(map(outcome, requests))

    def trial(self, params: RequestParams) -> ServerRequest:
        """The smallest request with these settings. Raises BadJobError if they cannot be sent."""
        try:
            options = self.options_of(params) | {"max_tokens": 1}
        except InvalidRowError as error:
            raise BadJobError(str(error)) from None
        prompt = {"prompt": "Hello"} if params.raw else {"messages": [{"role": "user", "content": "Hello"}]}
        return ServerRequest([Body(COMPLETIONS if params.raw else CHAT, _members(prompt), options)], params)

    def _request(
        self, request: GenerationRequest, row: RowMedia, encoded: dict[int, tuple[list[Part], list[FileRead]]]
    ) -> ServerRequest:
        """`encoded` has the row's media so far, by the identity of each reference."""
        conversation, params, options = request.conversation, request.params, self.options_of(request.params)
        require_within(len(media := conversation.media()), MAX_ROW_MEDIA, "pictures and clips", "the row")
        require_within(sum(map(len, conversation.texts)), MAX_CHARACTERS, "characters", "the prompt")
        if params.raw and media:
            raise InvalidRowError("media_unsupported", "a server takes media only in a chat, so leave out --raw")
        if conversation.media("document"):
            raise InvalidRowError("media_unsupported", "only a row's own document is read, and none among the examples")
        size = 0
        for ref in media:
            if id(ref) not in encoded:
                encoded[id(ref)] = self._parts(ref, row, len(conversation.media(ref.modality)))
            size += sum(len(text) for part in encoded[id(ref)][0] for text in part[part["type"]].values())
            require_within(size, MAX_BODY_BYTES, "bytes or more", "the row's media, as it is sent,")
        if params.raw:
            path, prompt = COMPLETIONS, _members({"prompt": conversation.texts[0]})
        else:
            messages = [_message(turn, lambda ref: encoded[id(ref)][0]) for turn in conversation.turns]
            path, prompt = CHAT, _members({"messages": messages})
        seeds = [{"seed": _seed(params.seed, request.id, n)} if params.temperature else {} for n in range(params.n)]
        reads = {read[:2] + read[3:4]: read for ref in media for read in encoded[id(ref)][1]}
        return ServerRequest([Body(path, prompt, options | seed) for seed in seeds], params, list(reads.values()))

    def _options_of(self, params: RequestParams) -> dict[str, Any]:
        """The job's own settings have been checked, so what is refused here is a row's."""
        defaults = GenerationParams.model_fields
        unfit = [
            name for name in NOT_IN_PROTOCOL if name in defaults and getattr(params, name) != defaults[name].default
        ]
        unfit += ["continue_final_message"] * params.continue_final_message
        unfit += [params.constraint[0]] if params.constraint and params.constraint[0] != "json" else []
        if unfit:
            raise InvalidRowError("option_unsupported", f"OpenAI's protocol cannot express the request's {unfit[0]}")
        # These are always sent, as a server's own defaults may sample.
        options: dict[str, Any] = {"model": self._settings.model, "max_tokens": params.max_new_tokens}
        options |= {"temperature": params.temperature, "top_p": params.top_p if params.temperature else 1}
        options |= {
            name: value
            for name in ("presence_penalty", "frequency_penalty", "stop")
            if (value := getattr(params, name))
        }
        if (top := params.logprobs_top) is not None:
            options |= {"logprobs": top} if params.raw else {"logprobs": True, "top_logprobs": top or 1}
        if params.constraint:
            with row_guard("bad_value", "json_schema (--json-schema) cannot be used"):
                schema = closed(unwrapped(json.loads(params.constraint[1])))
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return options

    def _parts(self, ref: MediaRef, row: RowMedia, in_row: int) -> tuple[list[Part], list[FileRead]]:
        """A clip goes as its frames, as the protocol has no video."""
        settings, policy, is_clip = self._settings, self.access.policy(ref, row), ref.modality == "video"
        tokens = settings.max_video_tokens if is_clip else settings.max_image_tokens
        pixels = tokens * TOKEN_PIXELS or MAX_PIXELS

        def fitted(width: int, height: int, frames: int) -> Size | None:
            return fitted_size(width, height, pixels / frames) if width * height * frames > pixels else None

        wanted = Wanted(
            Fit(fitted, Image.Image.resize),
            fps=settings.fps or DEFAULT_FPS,
            max_frames=settings.max_frames or DEFAULT_MAX_FRAMES,
            in_row=in_row,
            page_size=(lambda width, height: scaled(width, height, min(pixels, MAX_PAGE_PIXELS))) if tokens else None,
        )
        decoded = modality_of(ref).decode(ref, policy, wanted, 0)
        if ref.modality == "audio":
            sound = {"data": base64.b64encode(as_wav(decoded, RATE)).decode(), "format": "wav"}
            return [{"type": "input_audio", "input_audio": sound}], policy.reads
        pictures = list(map(Image.fromarray, decoded.frames)) if is_clip else [decoded]
        count, height, width = MODALITIES[ref.modality].shape(decoded)
        size = fitted(width, height, count) or (width, height)
        return [_picture_part(padded(picture.resize(size))) for picture in pictures], policy.reads


def _picture_part(picture: Image.Image) -> Part:
    """It has only pixels, so no metadata leaves the machine."""
    if math.prod(picture.size) <= LOSSLESS_PIXELS:
        picture.save(buffer := io.BytesIO(), form := "png", compress_level=1, icc_profile=None)
    else:
        picture.save(buffer := io.BytesIO(), form := "jpeg", quality=95, subsampling=0, comment=b"")
    url = f"data:image/{form};base64,{base64.b64encode(buffer.getbuffer()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _message(turn: Turn, parts_of: Callable[[MediaRef], list[Part]]) -> dict[str, Any]:
    if key := min(turn.extras.keys() - {*NOTES, *MESSAGE_KEYS}, default=None):
        problem = f"OpenAI's protocol has no place for the {key!s:.40} of a message"
        raise InvalidRowError("bad_messages", f"{problem}; --ignore-option {key!s:.40} leaves it out")
    extras = {key: turn.extras[key] for key in MESSAGE_KEYS if key in turn.extras}
    if calls := extras.get("tool_calls"):
        extras["tool_calls"] = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
    parts = (parts_of(one) if isinstance(one, MediaRef) else [{"type": "text", "text": one}] for one in turn.parts)
    content = [part for own in parts for part in own] if turn.media else "".join(turn.texts)
    return {"role": turn.role, "content": content, **extras}


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take them parsed, and servers as JSON text."""
    arguments = function.get("arguments", {})
    return function | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}


def _members(value: dict[str, Any]) -> bytes:
    return json.dumps(value).encode()[1:-1]


def _seed(seed: int, id: str, sample: int) -> int:
    """In 31 bits, which every server takes."""
    return int.from_bytes(hashlib.sha256(ascii([seed, id, sample]).encode()).digest()[:4]) >> 1
