"""A conversation's media, as the model's processor takes them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch

from shardgen.errors import BadJobError, InvalidRowError, is_out_of_memory, suggestion
from shardgen.media.access import AnyRequest, MediaAccess
from shardgen.media.audio import RATE, USUAL_SECONDS
from shardgen.media.decoded import DecodedMedia
from shardgen.media.image import needs_padding, pixels_of
from shardgen.media.limits import MAX_ROW_MEDIA, MAX_ROW_PIXELS, require_within
from shardgen.media.modalities import MODALITIES, MODEL_MODALITIES, modality_of
from shardgen.media.modality import Wanted
from shardgen.media.opening import RowMedia
from shardgen.media.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from shardgen.prepare.pixel_bytes import AS_BYTES, TENSORS, normalisation_of
from shardgen.prepare.token_limits import Media, TokenLimit, token_limit
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.conversation import Conversation
from shardgen.types.media import MAX_FRAMES, FileRead, MediaRef
from shardgen.types.prepared import Normalisation
from shardgen.types.request import GenerationRequest

Output = TypeVar("Output")
Tensors = Mapping[str, Any]
Options = Mapping[str, Mapping[str, Any]]  # by kind of media

# The processors that take more sound at a time than the usual.
HEARD_SECONDS = {"Qwen3ASRProcessor": 1200}
# Before a row's pictures take more pixels than this, all their headers are read.
UNCHECKED_PIXELS = 2**26
BYTES_A_PIXEL = 4  # as Pillow keeps RGB
# Frames are sampled before the processor sees them, and its output must be tensors.
RESERVED_OPTIONS = {
    "fps": "use --fps",
    "num_frames": "use --max-frames",
    "max_frames": "use --max-frames",
    "min_frames": "use --fps",
    **dict.fromkeys(("do_sample_frames", "video_metadata", "return_metadata", "return_tensors"), "leave it out"),
}


@dataclass(frozen=True)
class Visuals:
    """A row's decoded media."""

    media: Mapping[str, list[Any]]  # by modality, for those that it has
    options: Options
    limits: Mapping[str, TokenLimit]  # by modality
    reads: Sequence[FileRead] = ()

    def through(self, process: Callable[..., Output]) -> Output:
        """Processors do not say which sizes they take. So dots and strips are padded only if they are refused."""
        try:
            return process(**self._arguments())
        except Exception as error:
            sizes = (MODALITIES[kind].shape(one)[1:] for kind, media in self.media.items() for one in media)
            if is_out_of_memory(error) or not any(map(needs_padding, sizes)):
                raise
        roomy = {kind: list(map(MODALITIES[kind].padded, media)) for kind, media in self.media.items()}
        return process(**replace(self, media=roomy)._arguments())

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for kind, media in self.media.items():
            limited, for_limit = self.limits[kind].apply(media) if kind in self.limits else (media, {})
            (values, for_media), name = MODALITIES[kind].for_processor(limited), MODALITIES[kind].argument
            options = {**self.options[kind], **for_limit, **for_media}
            # A model's own processor may take its options only flat.
            arguments |= {name: values} | ({f"{name}_kwargs": options} if len(self.media) > 1 else options)
        return arguments


class VisualLoader:
    """Decodes a conversation's media for the preparer."""

    def __init__(self, processor: Any, settings: GeneratorSettings, stores: Stores, hears: bool = False) -> None:
        self._parts = {kind: getattr(processor, one.processor, None) for kind, one in MODEL_MODALITIES.items()}
        extractor = self._parts.pop("audio")
        self._options = {**_options_by_kind(settings.processor_option, self._parts), "audio": {}}
        self._parts["audio"] = extractor if hears and getattr(extractor, "sampling_rate", None) == RATE else None
        self._heard_seconds = HEARD_SECONDS.get(type(processor).__name__, USUAL_SECONDS)
        if settings.sound and not (self.takes("audio") and self.takes("video")):
            raise BadJobError("sound (--sound) cannot apply: it needs a model that takes both video and sound")
        if settings.split and not (self.takes("audio") or self.takes("video")):
            raise BadJobError("split (--split) cannot apply: this model takes neither video nor sound")
        self.access = MediaAccess(settings, stores, self._heard_seconds, self._check_request)
        if (settings.fps or settings.max_frames) and not self.takes("video"):
            raise BadJobError("fps and max_frames cannot apply: this model takes no video")
        self._processor, self._limits = processor, dict[str, TokenLimit]()
        self._normalisations: dict[str, Normalisation] = {}  # by each kind that the processor leaves as bytes
        for kind in ("image", "video"):
            tokens = getattr(settings, name := f"max_{kind}_tokens")
            is_asked = tokens not in (0, GeneratorSettings.model_fields[name].default)
            if is_asked and not self.takes(kind):
                raise BadJobError(f"{name} cannot apply: this model takes no {kind}")
            if tokens and self.takes(kind) and name not in settings.replaced_limits:
                self._limits[kind] = token_limit(processor, kind, tokens, self._options[kind], is_asked)
            if how := normalisation_of(self._parts[kind], self._options[kind]):
                self._normalisations[kind] = how
                self._options = {**self._options, kind: {**self._options[kind], **AS_BYTES}}
        self._fps = settings.fps or self._of_video("fps") or DEFAULT_FPS
        self._max_frames = settings.max_frames or self._of_video("max_frames", "num_frames") or DEFAULT_MAX_FRAMES
        self.decoded = DecodedMedia()

    def takes(self, kind: str) -> bool:
        return self._parts.get(kind) is not None

    def check(self, conversation: Conversation) -> None:
        for ref in conversation.media():
            self._require_taken(ref.modality)
        images, videos = conversation.media("image"), conversation.media("video")
        if images and videos and "pixel_values" in self._parts["video"].model_input_names:  # type: ignore[union-attr]
            raise InvalidRowError("media_unsupported", "this model takes images or a video in one row, not both")
        require_within(len(conversation.media()), MAX_ROW_MEDIA, "pictures and clips", "the row")
        require_within(sum(len(part.files) for part in videos), MAX_FRAMES, "frames", "the row")
        require_within(sum(part.options.nframes or 0 for part in videos), MAX_FRAMES, "frames", "the row")

    def load(self, conversation: Conversation, row: RowMedia) -> Visuals:
        media, reads, pixels = dict[str, list[Any]](), list[FileRead](), 0
        pictures = conversation.media("image")

        @cache
        def check_headers() -> None:
            rest = pictures[len(media.get("image", ())) :]
            total = pixels + sum(pixels_of(ref, self.access.policy(ref, row)) for ref in rest if not ref.page)
            require_within(total, MAX_ROW_PIXELS, "pixels", "the row's set of pictures")

        def reserve(total: int) -> None:
            if total > UNCHECKED_PIXELS and len(pictures) > 1:
                check_headers()
            row.reserve(total)

        for ref in conversation.media():
            wanted = self._wanted(ref.modality, len(conversation.media(ref.modality)))
            decoded, its_reads = self._decoded(ref, wanted, replace(row, reserve=reserve), pixels)
            pixels += math.prod(MODALITIES[ref.modality].shape(decoded))
            require_within(pixels, MAX_ROW_PIXELS, "pixels or more", "the row's set of pictures")
            row.reserve(pixels)
            media.setdefault(ref.modality, []).append(decoded)
            reads += [read for read in its_reads if read not in reads]
        return Visuals(media, self._options, self._limits, reads)

    def process(self, visuals: Visuals, process: Callable[..., Tensors]) -> tuple[Tensors, dict[str, Normalisation]]:
        """Also returns how to normalise the tensors that are bytes."""
        tensors, smaller = visuals.through(process), dict(visuals.media)
        for kind, limit in self._limits.items():
            if kind in smaller and not limit.is_exact and tensors["input_ids"].numel() > limit.tokens:
                smaller[kind] = [limit.shrunk(one, partial(self._count, kind)) for one in smaller[kind]]
        pairs = (pair for kind in smaller for pair in zip(smaller[kind], visuals.media[kind], strict=True))
        if any(new is not old for new, old in pairs):
            tensors = replace(visuals, media=smaller).through(process)
        hows = {TENSORS[kind]: how for kind, how in self._normalisations.items() if kind in smaller}
        small = {name: tensors[name].to(torch.uint8) for name in hows}
        small |= {name: tensors[name].bool() for name in tensors.keys() & {"pixel_attention_mask"} if hows}
        return {**tensors, **small}, hows

    def _require_taken(self, kind: str) -> None:
        if not self.takes(kind):
            raise InvalidRowError("media_unsupported", f"the row has {kind} input, which this model does not take")

    def _check_request(self, request: AnyRequest) -> None:
        if isinstance(request, GenerationRequest):
            self.check(request.conversation)
        elif request.ref.modality != "document":  # a text model may be asked about a page's text
            self._require_taken(request.ref.modality)

    def _decoded(self, ref: MediaRef, wanted: Wanted, row: RowMedia, pixels_before: int) -> tuple[Any, list[FileRead]]:
        modality, policy = modality_of(ref), self.access.policy(ref, row)
        return self.decoded.once(
            None if ref.is_part else ref.content,  # which no neighbour is likely to want
            (ref.modality, ref.file_path and os.fspath(ref.folder), ref.options, wanted),
            lambda: (modality.decode(ref, policy, wanted, pixels_before), policy.reads),
            lambda pair: BYTES_A_PIXEL * math.prod(modality.shape(pair[0])),
            waits=not pixels_before,
        )

    def _count(self, kind: str, media: Media) -> int:
        """Its placeholder is the commonest token when it goes through the processor alone."""
        text = str(getattr(self._processor, f"{kind}_token", ""))
        process = partial(self._processor, text=[text], return_tensors="pt")
        tokens = Visuals({kind: [media]}, self._options, self._limits).through(process)["input_ids"]
        return int(tokens.flatten().bincount().max())

    def _wanted(self, kind: str, count: int) -> Wanted:
        limit = self._limits.get(kind)
        wanted = Wanted(limit.fit if limit else None, self._side_multiple(kind), max_seconds=self._heard_seconds)
        if kind != "video":
            return wanted._replace(page_size=limit.page_size if limit else None)
        # Qwen's tower takes frames in pairs, and its processor refuses a lone one.
        multiple = self._of_video("temporal_patch_size") or 1
        return wanted._replace(fps=self._fps, max_frames=self._max_frames, frame_multiple=multiple, in_row=count)

    def _side_multiple(self, kind: str) -> int:
        """Qwen's processors round each side to this, also upwards."""
        sizes = [getattr(self._parts[kind], name, None) for name in ("patch_size", "merge_size")]
        return math.prod(size for size in sizes if isinstance(size, int)) if all(sizes) else 1

    def _of_video(self, *names: str) -> Any:
        return next(filter(None, (getattr(self._parts["video"], name, None) for name in names)), None)


def _options_by_kind(options: Mapping[str, Any], parts: Mapping[str, Any]) -> Options:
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
