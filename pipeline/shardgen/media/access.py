"""What a request's media needs before any model sees it: its downloads, its sizes and its parts."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from shardgen.errors import InvalidRowError, describe, is_out_of_memory, row_guard
from shardgen.fetch.links import Link
from shardgen.media.limits import MAX_ROW_MEDIA, require_within
from shardgen.media.modalities import modality_of
from shardgen.media.opening import MediaPolicy, RowMedia
from shardgen.media.reach import Reach, media_roots
from shardgen.media.splitting import Splitter
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.media import FileRead, MediaRef, MediaSize
from shardgen.types.parts import Split, SplitRequest
from shardgen.types.request import GenerationRequest
from shardgen.values import page_ranges

AnyRequest = GenerationRequest | SplitRequest


class MediaAccess:
    """For a loaded model and for a server alike. It is safe on many threads."""

    def __init__(
        self,
        settings: GeneratorSettings,
        stores: Stores,
        heard_seconds: float,
        check: Callable[[AnyRequest], None] = lambda request: None,
    ) -> None:
        """`check` raises InvalidRowError for media that the model does not take."""
        self.settings, self.stores, self._check = settings, stores, check
        self._roots, pages = media_roots(settings.media_root, stores), settings.pages and page_ranges(settings.pages)
        self._splitter = Splitter(
            pages or None, settings.split, settings.min_scene, settings.max_scene, settings.sound, heard_seconds
        )

    def policy(self, ref: MediaRef, row: RowMedia, reads: list[FileRead] | None = None) -> MediaPolicy:
        return MediaPolicy(self._reach(ref), row, [] if reads is None else reads)

    def links(self, requests: Sequence[AnyRequest]) -> list[Link]:
        """What has to be downloaded for them. Nothing for a request that is going to be refused."""
        places = []
        for request in requests:
            if self.settings.allow_host or any(os.fspath(ref.folder).startswith("http") for ref in request.media):
                with suppress(InvalidRowError):
                    self._check(request)
                    for file in (file for ref in request.media for file in ref.files):
                        # Decoding meets the same fault, after the files before this one.
                        with suppress(InvalidRowError), row_guard("bad_value", "its path or URL is malformed"):
                            places.append(file.file_path and self._reach(file).locate(file.file_path, file.modality))
        return [place for place in dict.fromkeys(places) if isinstance(place, Link)]

    def conditions(self, row: RowMedia) -> Callable[[GenerationRequest], Failure | None]:
        """Tells why not to make one of a row's requests, if so. Its conditions are all about the same media."""
        sizes, reads = list[MediaSize](), list[FileRead]()

        def refusal(request: GenerationRequest) -> Failure | None:
            if not (condition := request.condition):
                return None
            require_within(len(condition.media), MAX_ROW_MEDIA, "pictures and clips", "the row")
            with row_guard("media_undecodable", "its media cannot be measured"):
                sizes[:] = sizes or [
                    modality_of(ref).measure(ref, self.policy(ref, row, reads)) for ref in condition.media
                ]
            return condition.decide(sizes, reads)

        return refusal

    def split(self, request: SplitRequest, row: RowMedia) -> Split | Failure:
        try:
            with row_guard("media_undecodable", "its media cannot be split"):
                self._check(request)
                return self._splitter(request, self.policy(request.ref, row))
        except InvalidRowError as error:
            return Failure.of(error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Failure("out_of_memory", f"out of memory while splitting its media ({describe(error)})")

    def _reach(self, ref: MediaRef) -> Reach:
        return Reach.of(ref.folder, self.stores, self._roots, self.settings.allow_host)
