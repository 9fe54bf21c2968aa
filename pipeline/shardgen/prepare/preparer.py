"""Turning a request into tokens and pixels with the model's own chat template and processor."""

import os
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import torch
from transformers.video_utils import VideoMetadata

from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_out_of_memory, suggestion
from shardgen.kernels.device import pixels_as, staged
from shardgen.models.loading import LoadedModel
from shardgen.prepare.conversation import Conversation, build_conversation
from shardgen.prepare.images import load_image
from shardgen.prepare.tokens import encode_text
from shardgen.prepare.video import load_video
from shardgen.records import Prepared, Request
from shardgen.settings import MAX_TOKENS, GeneratorSettings
from shardgen.stores.location import Location, Stores

PER_TOKEN_TENSORS = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")
# For processors that name no sampling of their own.
DEFAULT_FPS = 1
DEFAULT_MAX_FRAMES = 32
# Frames are sampled before the processor sees them, and its output must be tensors.
RESERVED_OPTIONS = {
    "fps": "use --fps",
    "num_frames": "use --max-frames",
    "max_frames": "use --max-frames",
    "min_frames": "use --fps",
    **dict.fromkeys(("do_sample_frames", "video_metadata", "return_metadata", "return_tensors"), "leave it out"),
}


class Preparer:
    def __init__(self, loaded: LoadedModel, settings: GeneratorSettings, stores: Stores, raised_limit: int = 0) -> None:
        self._loaded, self._settings, self._stores, self._raised_limit = loaded, settings, stores, raised_limit
        self._processor, self._tokenizer = loaded.processor, loaded.tokenizer
        self._device, self._dtype = loaded.model.device, loaded.model.dtype
        self._multimodal = self._processor is not self._tokenizer
        self._parts = {kind: getattr(self._processor, f"{kind}_processor", None) for kind in ("image", "video")}
        self._options = _options_by_kind(settings.processor_option, self._parts)
        if (settings.fps or settings.max_frames) and not self.takes("video"):
            raise BadJobError("fps and max_frames cannot apply: this model takes no video")
        owners = (self._processor, self._tokenizer)
        self._templated = next((owner for owner in owners if getattr(owner, "chat_template", None)), None)

    @property
    def has_chat_template(self) -> bool:
        return self._templated is not None

    def takes(self, kind: str) -> bool:
        return self._parts[kind] is not None

    def prepare(self, key: int, request: Request) -> Prepared:
        own_limit = _own_limit(request.max_new_tokens)
        limit = own_limit or self._settings.max_new_tokens
        try:
            tensors = self._encode(request) if request.tensors is None else _own_tensors(request)
            if isinstance(tensors, list):
                prepared = Prepared(key, self._checked(tensors), limit)
            else:
                prepared = self._from_tensors(key, tensors, limit)
        except Exception as error:
            if isinstance(error, InvalidRowError | JobError) or is_out_of_memory(error):
                raise
            raise InvalidRowError(f"the model's template or processor refused it: {describe(error)}") from error
        context = self._loaded.context_length
        if context is not None and prepared.length + limit > context:
            raise InvalidRowError(
                f"the prompt is too long: {prepared.length} tokens plus max_new_tokens {limit} "
                f"exceed the model's context length of {context}; shorten it or lower max_new_tokens"
            )
        if self._raised_limit > limit and not own_limit:
            return replace(prepared, max_new_tokens=min(self._raised_limit, (context or 2**63) - prepared.length))
        return prepared

    def _encode(self, request: Request) -> Mapping[str, Any] | list[int]:
        """A processor's tensors, or a text model's tokens."""
        conversation = build_conversation(request, self._settings.prompt, self._settings.system)
        media = self._load_media(conversation, os.fspath(request.folder))
        text = self._render(conversation)
        # A text model's template writes every special token itself. Some processors' leave BOS to the tokenizer.
        bos = self._tokenizer.bos_token
        complete = (self.has_chat_template and not self._multimodal) or bool(bos and text.startswith(bos))
        if not self._multimodal:
            return encode_text(self._tokenizer, text, add_special_tokens=not complete)
        return dict(self._processor(text=[text], add_special_tokens=not complete, return_tensors="pt", **media))

    def _render(self, conversation: Conversation) -> str:
        if self._templated is None:
            return "\n\n".join(conversation.values("text"))
        text: str = self._templated.apply_chat_template(
            conversation.messages(as_parts=self._multimodal),
            add_generation_prompt=True,
            tokenize=False,
            # transformers warns about a variable that the template does not use.
            **({"enable_thinking": False} if "enable_thinking" in str(self._templated.chat_template) else {}),
        )
        return text

    def _load_media(self, conversation: Conversation, start: str) -> dict[str, Any]:
        """The processor's arguments for the conversation's media."""
        images, videos = conversation.values("image"), conversation.values("video")
        if not images and not videos:
            return {}
        folder = self._stores.at(start)
        for kind, values in (("image", images), ("video", videos)):
            if values and not self.takes(kind):
                raise InvalidRowError(f"the row has {kind} input, which this model does not take")
        if images and videos and "pixel_values" in self._parts["video"].model_input_names:  # type: ignore[union-attr]
            raise InvalidRowError("this model takes images or a video in one row, not both")
        arguments: dict[str, Any] = {}
        if images:
            arguments |= {"images": [[load_image(image, folder) for image in images]], **self._options["image"]}
        if videos:
            arguments |= self._video_arguments(videos, folder)
        return arguments

    def _video_arguments(self, videos: list[Any], folder: Location) -> dict[str, Any]:
        def own(*names: str) -> Any:
            return next(filter(None, (getattr(self._parts["video"], name, None) for name in names)), None)

        fps = self._settings.fps or own("fps") or DEFAULT_FPS
        most = self._settings.max_frames or own("max_frames", "num_frames") or DEFAULT_MAX_FRAMES
        # Qwen's tower takes frames in pairs, and its processor refuses a lone one.
        clips = [load_video(video, folder, fps, most).filled_to(own("temporal_patch_size") or 1) for video in videos]
        metadata = []
        for clip in clips:
            rate = clip.total_frames / clip.duration
            indices = [round(time * rate) for time in clip.times]
            metadata.append(VideoMetadata(clip.total_frames, rate, duration=clip.duration, frames_indices=indices))
        frames = [clip.frames for clip in clips]
        return {"videos": [frames], "video_metadata": metadata, "do_sample_frames": False, **self._options["video"]}

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidRowError("the prompt has no tokens")
        # On CUDA a token outside the embedding table would break the context for every other row.
        if min(tokens) < 0 or max(tokens) >= self._loaded.vocabulary_size:
            raise InvalidRowError(f"the prompt has tokens outside the model's 0 to {self._loaded.vocabulary_size - 1}")
        return tokens

    def _from_tensors(self, key: int, inputs: Mapping[str, Any], limit: int) -> Prepared:
        tensors = {name: torch.as_tensor(value).cpu() for name, value in inputs.items() if value is not None}
        ids = torch.atleast_2d(tensors.pop("input_ids"))
        if ids.ndim != 2 or len(ids) != 1:
            raise InvalidRowError(f"input_ids must hold one conversation, not the shape {tuple(ids.shape)}")
        real = tensors.pop("attention_mask", torch.ones_like(ids)).flatten().bool()
        if ids.is_floating_point() and ids.numel():
            raise InvalidRowError("input_ids must be whole numbers")
        tokens = self._checked(ids[0, real].tolist())
        per_token = {
            name: torch.atleast_2d(tensors.pop(name))[:, real] for name in PER_TOKEN_TENSORS if name in tensors
        }
        # Cast and pinned here, off the engine's thread, so that their copy to a GPU holds nothing up.
        media = {name: staged(pixels_as(tensor, self._dtype), self._device) for name, tensor in tensors.items()}
        return Prepared(key, tokens, limit, media, per_token if self._multimodal else {})


def _own_limit(own: Any) -> int | None:
    if own is None or own != own:  # pandas writes a missing number as NaN
        return None
    if (
        isinstance(own, bool)
        or not isinstance(own, Real | Decimal)
        or not 1 <= float(own) <= MAX_TOKENS
        or float(own) % 1
    ):
        raise InvalidRowError(f"max_new_tokens must be a whole number from 1 to {MAX_TOKENS}, not {own!r:.40}")
    return int(float(own))


def _own_tensors(request: Request) -> Mapping[str, Any]:
    others = (request.prompt, request.messages, request.system, request.image, request.images, request.video)
    if any(other is not None for other in others):
        raise InvalidRowError("a request made from tensors cannot also have text or media")
    if not isinstance(request.tensors, Mapping) or "input_ids" not in request.tensors:
        raise InvalidRowError("the request's tensors have no input_ids")
    return request.tensors


def _options_by_kind(options: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Processors skip an option that they do not know, so a misspelt one is refused here."""
    known = {
        kind: set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())) for kind, part in parts.items()
    }
    every = set().union(*known.values())
    for name in options:
        if not any(parts.values()):
            raise BadJobError(f"processor option {name} cannot apply: this model has no image or video processor")
        if name in RESERVED_OPTIONS:
            raise BadJobError(f"processor option {name} is set by shardgen; {RESERVED_OPTIONS[name]}")
        if name not in every:
            hint = suggestion(name, every) or f"; it has {', '.join(sorted(every - set(RESERVED_OPTIONS)))}"
            raise BadJobError(f"the model's processor has no option {name}{hint}")
    return {kind: {name: value for name, value in options.items() if name in known[kind]} for kind in parts}
