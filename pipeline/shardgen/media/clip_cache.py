"""Reading clips in an object store in pieces that are kept, so that the segments of one clip download it once."""

from typing import Any

from shardgen.media.decoded import DecodedMedia
from shardgen.stores.location import Stores

PIECE_BYTES = 4 << 20
KEPT_BYTES = 512 << 20


class ClipCache:
    """One serves all of a worker's threads and helper processes."""

    def __init__(self, stores: Stores) -> None:
        self._stores, self._kept = stores, DecodedMedia(KEPT_BYTES)

    def get(self, url: str, piece: int | None) -> Any:
        """Returns a piece's bytes. Without a piece, it returns the file's entry, or None if there is no file."""
        location = self._stores.at(url)
        if piece is None:
            return self._kept.once(url, None, location.stat, lambda entry: 0, waits=True)
        start = piece * PIECE_BYTES
        stop = min(start + PIECE_BYTES, self.get(url, None).size)
        return self._kept.once(url, piece, lambda: location.read(start, stop), len, waits=True)
