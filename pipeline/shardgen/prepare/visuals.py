"""A conversation's pictures and clips, as the model's processor takes them."""

import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from shardgen.errors import BadJobError, InvalidRowError, is_out_of_memory, row_guard, suggestion
from shardgen.fetch.links import Link
from shardgen.prepare.conversation import MEDIA_TYPES, Conversation
from shardgen.prepare.decoded import DecodedMedia
from shardgen.prepare.images import Fit, fitted_size, load_image, needs_padding, padded, pixels_of
from shardgen.prepare.limits import MAX_PIXELS, MAX_ROW_MEDIA, MAX_ROW_PIXELS, require_within
from shardgen.prepare.media import MediaPolicy, RowMedia, link_of
from shardgen.prepare.parts import MediaOptions, MediaPart
from shardgen.prepare.pixel_bytes import AS_BYTES, TENSORS, normalisation_of
from shardgen.prepare.reach import Reach, media_roots
from shardgen.prepare.token_limits import Media, TokenLimit, token_limit
from shardgen.prepare.video import Clip, Sampling, load_frames, load_video
from shardgen.records import FileRead, Normalisation
from shardgen.settings import MAX_FRAMES, GeneratorSettings
from shardgen.stores.location import Stores

Output = TypeVar("Output")
Tensors = Mapping[str, Any]
Options = Mapping[str, Mapping[str, Any]]  # by kind of media

# For processors that name no sampling of their own.
DEFAULT_FPS = 1
DEFAULT_MAX_FRAMES = 32
# Processors work out times as a frame's number over a constant rate. With this one, they get the real times.
TICKS_PER_SECOND = 1000
# Before a row's pictures take more pixels than this, all their headers are read.
UNCHECKED_PIXELS = 2**26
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
    images: list[Image.Image]
    clips: list[Clip]
    options: Options
    limits: Mapping[str, TokenLimit] = field(default_factory=dict)  # by kind of media
    reads: Sequence[FileRead] = ()

    def through(self, process: Callable[..., Output]) -> Output:
        """Processors do not say which sizes they take. So dots and strips are padded only if they are refused."""
        try:
            return process(**self._arguments())
        except Exception as error:
            sizes = [image.size for image in self.images] + [clip.frames.shape[1:3] for clip in self.clips]
            if is_out_of_memory(error) or not any(map(needs_padding, sizes)):
                raise
        roomy = replace(self, images=list(map(padded, self.images)), clips=[clip.padded() for clip in self.clips])
        return process(**roomy._arguments())

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self.images:
            images, options = self._limited("image", self.images)
            arguments |= {"images": [images], "images_kwargs": options}
        if self.clips:
            clips, options = self._limited("video", self.clips)
            # Channels first: that is how a processor reads a shape that could be either, such as three rows of pixels.
            arguments["videos"] = [[clip.frames.transpose(0, 3, 1, 2) for clip in clips]]
            options |= {"video_metadata": list(map(_metadata, clips)), "do_sample_frames": False}
            arguments["videos_kwargs"] = options
        if not (self.images and self.clips):  # a model's own processor may take its options only flat
            flat = arguments.pop("images_kwargs", {}) | arguments.pop("videos_kwargs", {})
            arguments |= flat
        return arguments

    def _limited(self, kind: str, media: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        media, options = self.limits[kind].apply(media) if kind in self.limits else (media, {})
        return list(media), {**self.options[kind], **options}


class VisualLoader:
    """Decodes a conversation's pictures and clips for the preparer."""

    def __init__(self, processor: Any, settings: GeneratorSettings, stores: Stores) -> None:
        self._parts = {kind: getattr(processor, f"{kind}_processor", None) for kind in MEDIA_TYPES}
        self._options = _options_by_kind(settings.processor_option, self._parts)
        if (settings.fps or settings.max_frames) and not self.takes("video"):
            raise BadJobError("fps and max_frames cannot apply: this model takes no video")
        self._processor, self._limits = processor, dict[str, TokenLimit]()
        self._normalisations: dict[str, Normalisation] = {}  # by each kind that the processor leaves as bytes
        for kind in MEDIA_TYPES:
            tokens = getattr(settings, name := f"max_{kind}_tokens")
            is_asked = tokens not in (0, GeneratorSettings.model_fields[name].default)
            if is_asked and not self.takes(kind):
                raise BadJobError(f"{name} cannot apply: this model takes no {kind}")
            if tokens and self.takes(kind) and name not in settings.replaced_limits:
                self._limits[kind] = token_limit(processor, kind, tokens, self._options[kind], is_asked)
            if how := normalisation_of(self._parts[kind], self._options[kind]):
                self._normalisations[kind] = how
                self._options = {**self._options, kind: {**self._options[kind], **AS_BYTES}}
        self._fps = settings.fps or self._own("fps") or DEFAULT_FPS
        self._max_frames = settings.max_frames or self._own("max_frames", "num_frames") or DEFAULT_MAX_FRAMES
        self.decoded = DecodedMedia()
        self._stores, self._hosts = stores, settings.allow_host
        self._roots = media_roots(settings.media_root, stores)

    def takes(self, kind: str) -> bool:
        return self._parts[kind] is not None

    def check(self, conversation: Conversation) -> None:
        images, videos = conversation.media("image"), conversation.media("video")
        for kind, parts in (("image", images), ("video", videos)):
            if parts and not self.takes(kind):
                raise InvalidRowError("media_unsupported", f"the row has {kind} input, which this model does not take")
        if images and videos and "pixel_values" in self._parts["video"].model_input_names:  # type: ignore[union-attr]
            raise InvalidRowError("media_unsupported", "this model takes images or a video in one row, not both")
        require_within(len(images) + len(videos), MAX_ROW_MEDIA, "pictures and clips", "the row")
        require_within(sum(len(part.files) for part in videos), MAX_FRAMES, "frames", "the row")
        require_within(sum(part.options.nframes or 0 for part in videos), MAX_FRAMES, "frames", "the row")

    def links(self, conversation: Conversation, folder: str | os.PathLike[str]) -> list[Link]:
        """What `load` needs to have been downloaded."""
        self.check(conversation)
        policy, links = MediaPolicy(Reach.of(folder, self._stores, self._roots, self._hosts)), []
        for kind, value in (file for part in conversation.media() for file in part.files):
            # `load` meets the same fault, after the values before this one.
            with suppress(InvalidRowError), row_guard("bad_value", "its path or URL is malformed"):
                links.append(link_of(value, policy, kind))
        return list(dict.fromkeys(filter(None, links)))

    def load(self, conversation: Conversation, folder: str | os.PathLike[str], row: RowMedia) -> Visuals:
        reach, reads = Reach.of(folder, self._stores, self._roots, self._hosts), list[FileRead]()
        images, videos = conversation.media("image"), conversation.media("video")
        clips, pictures, pixels = list[Clip](), list[Image.Image](), 0

        def once(part: MediaPart, how: Hashable, row: RowMedia, decode: Callable[..., Output]) -> Output:
            policy = MediaPolicy(reach, row)
            media, own = self.decoded.once(
                part.value,
                (os.fspath(folder), how),
                lambda: (decode(part.value, policy), policy.reads),
                _bytes_of,
                not pixels,
            )
            reads.extend(one for one in own if one not in reads)
            return media

        @cache
        def check_headers() -> None:
            total = pixels + sum(pixels_of(part.value, MediaPolicy(reach, row)) for part in images[len(pictures) :])
            require_within(total, MAX_ROW_PIXELS, "pixels", "the row's set of pictures")

        def reserve(total: int) -> None:
            if total > UNCHECKED_PIXELS and len(images) > 1:
                check_headers()
            row.reserve(total)

        for part in videos:
            sampling, load = self._sampling(part.options, len(videos)), load_frames if part.is_frames else load_video
            clip = once(part, sampling, row, partial(load, sampling=sampling, pixels_before=pixels))
            row.reserve(pixels := pixels + clip.frames.size // 3)
            # Qwen's tower takes frames in pairs, and its processor refuses a lone one.
            clips.append(clip.filled_to(self._own("temporal_patch_size") or 1))
        for part in images:
            fit = None if part.options.max_pixels else self._fit("image")
            picture = once(part, fit, replace(row, reserve=reserve), partial(load_image, pixels_before=pixels, fit=fit))
            pixels += picture.width * picture.height
            require_within(pixels, MAX_ROW_PIXELS, "pixels or more", "the row's set of pictures")
            row.reserve(pixels)
            if most := part.options.max_pixels:
                picture = picture.resize(fitted_size(*picture.size, most, self._side_multiple("image")))
            pictures.append(picture)
        return Visuals(pictures, clips, self._options, self._limits, reads)

    def process(self, visuals: Visuals, process: Callable[..., Tensors]) -> tuple[Tensors, dict[str, Normalisation]]:
        """Also returns how to normalise the tensors that are bytes."""
        by_kind: dict[str, list[Any]] = {"image": visuals.images, "video": visuals.clips}
        tensors, smaller = visuals.through(process), dict(by_kind)
        for kind, limit in self._limits.items():
            if not limit.is_exact and tensors["input_ids"].numel() > limit.tokens:
                smaller[kind] = [limit.shrunk(one, self._count) for one in by_kind[kind]]
        if any(new is not old for kind in by_kind for new, old in zip(smaller[kind], by_kind[kind], strict=True)):
            tensors = replace(visuals, images=smaller["image"], clips=smaller["video"]).through(process)
        hows = {TENSORS[kind]: how for kind, how in self._normalisations.items() if by_kind[kind]}
        small = {name: tensors[name].to(torch.uint8) for name in hows}
        small |= {name: tensors[name].bool() for name in tensors.keys() & {"pixel_attention_mask"} if hows}
        return {**tensors, **small}, hows

    def _count(self, media: Media) -> int:
        """Its placeholder is the commonest token when it goes through the processor alone."""
        images, clips = ([], [media]) if isinstance(media, Clip) else ([media], [])
        text = str(getattr(self._processor, "video_token" if clips else "image_token", ""))
        process = partial(self._processor, text=[text], return_tensors="pt")
        tokens = Visuals(images, clips, self._options, self._limits).through(process)["input_ids"]
        return int(tokens.flatten().bincount().max())

    def _fit(self, kind: str) -> Fit | None:
        return self._limits[kind].fit if kind in self._limits else None

    def _sampling(self, options: MediaOptions, clips: int) -> Sampling:
        """A part's own options beat the job's. A row's clips share its limits."""
        return Sampling(
            options.fps or self._fps,
            min(options.max_frames or self._max_frames, MAX_FRAMES // clips),
            options.nframes,
            options.video_start,
            options.video_end,
            options.max_pixels or MAX_PIXELS,
            min(options.total_pixels or MAX_PIXELS, MAX_PIXELS // clips),
            self._side_multiple("video") if options.max_pixels or options.total_pixels else 1,
            self._fit("video"),
        )

    def _side_multiple(self, kind: str) -> int:
        """Qwen's processors round each side to this, also upwards."""
        sizes = [getattr(self._parts[kind], name, None) for name in ("patch_size", "merge_size")]
        return math.prod(size for size in sizes if isinstance(size, int)) if all(sizes) else 1

    def _own(self, *names: str) -> Any:
        return next(filter(None, (getattr(self._parts["video"], name, None) for name in names)), None)


def _metadata(clip: Clip) -> Any:
    ticks = [round(time * TICKS_PER_SECOND) for time in clip.times]
    total = max(round(clip.duration * TICKS_PER_SECOND), ticks[-1] + 1)
    return VideoMetadata(total, TICKS_PER_SECOND, duration=clip.duration, frames_indices=ticks)


def _bytes_of(decoded: tuple[Any, Sequence[FileRead]]) -> int:
    media = decoded[0]
    return int(media.frames.nbytes if isinstance(media, Clip) else 4 * media.width * media.height)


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
