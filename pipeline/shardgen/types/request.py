"""A request as a Python caller writes it, and as a model gets it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, make_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shardgen.types.answer import Failure
from shardgen.types.conversation import Conversation
from shardgen.types.media import FileRead, MediaRef, MediaSize
from shardgen.types.params import REQUEST_OPTIONS, RequestParams

if TYPE_CHECKING:
    from PIL.Image import Image

Media: TypeAlias = "bytes | str | os.PathLike[str] | Mapping[str, Any] | Image"
_Options: Any = make_dataclass("_Options", [(name, Any, None) for name in REQUEST_OPTIONS], frozen=True, kw_only=True)


@dataclass(frozen=True)
class Request(_Options):  # type: ignore[misc]
    """One thing to answer. Media is bytes, a path, a `{bytes, path}` mapping or, for pictures, a PIL image.

    It also takes each of `REQUEST_OPTIONS` by keyword, such as `temperature`, `seed` or `response_format`.
    """

    prompt: str | None = None
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] | str | None = None
    system: str | None = None
    image: Media | None = None
    images: Sequence[Media] | None = None
    video: Media | None = None
    videos: Sequence[Media | Sequence[Media]] | None = None
    audio: Media | None = None
    audios: Sequence[Media] | None = None
    document: Media | None = None  # a PDF or a TIFF, whose pages are asked about one by one
    video_start: float | str | None = None  # seconds, or [HH:]MM:SS
    video_end: float | str | None = None
    max_new_tokens: int | None = None
    id: Any = None
    folder: str | os.PathLike[str] = "."  # where relative media paths start
    tensors: Mapping[str, Any] | None = None
    continue_final_message: bool = False  # go on with the assistant's turn that ends `messages`

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], *, max_new_tokens: int | None = None, id: Any = None) -> Request:
        """A request from a processor's output for one conversation, used as it is."""
        return cls(tensors=tensors, max_new_tokens=max_new_tokens, id=id)


class Condition(NamedTuple):
    """Whether to make a request depends on the size of media, which may have to be downloaded for that."""

    media: Sequence[MediaRef]
    # It gets the sizes and the files that were read, on any thread. It returns why not to make the request, if so.
    decide: Callable[[Sequence[MediaSize], Sequence[FileRead]], Failure | None]


class GenerationRequest(NamedTuple):
    """All that a model needs for one answer. Nothing is looked up later."""

    id: str  # with `params.seed`, it fixes the random draws
    conversation: Conversation
    params: RequestParams
    tensors: Mapping[str, Any] | None = None  # a processor's output, in place of the conversation
    condition: Condition | None = None
    may_be_followed: bool = False  # by other requests of its row, for which its media and its cache are worth keeping
    ask: str = ""  # its name, for `plan`

    @property
    def media(self) -> list[MediaRef]:
        """All that may have to be opened for it."""
        return [*self.conversation.media(), *(self.condition.media if self.condition else ())]


class Submission(NamedTuple):
    """Requests of one row that are made together. Their media is decoded and processed once."""

    key: int | None  # the row's, which comes back with the answers. None only holds bytes
    requests: Sequence[GenerationRequest]
    held_bytes: int = 0  # what the caller keeps until it has the answers
