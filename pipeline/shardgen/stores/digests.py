"""Digests of what was read of a file, by which a later run knows whether an answer still belongs to it.

Output folders store them, so what they cover must stay as it is.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import IO

import xxhash

from shardgen.stores.base import Entry
from shardgen.stores.location import Location
from shardgen.types.media import FileRead

BLOCK_BYTES = 256 << 10
BLOCKS_AT_ONCE = 16


class DigestedFile:
    """Reads a file in blocks, and remembers each one's digest. Of a long clip, a decoder reads only a few."""

    def __init__(self, entry: Entry, read: Callable[[int, int], bytes], piece_bytes: int) -> None:
        """`read` gets ranges of `piece_bytes`, which must be whole blocks."""
        self.entry, self._piece_bytes, self._digests = entry, piece_bytes, dict[int, bytes]()
        self._piece_at = lru_cache(maxsize=2)(lambda start: read(start, min(entry.size, start + piece_bytes)))

    def read(self, start: int, stop: int) -> bytes:
        """Up to the end of the block in which the range starts."""
        number, offset = divmod(start, BLOCK_BYTES)
        within = number * BLOCK_BYTES % self._piece_bytes
        block = memoryview(self._piece_at(number * BLOCK_BYTES - within))[within : within + BLOCK_BYTES]
        if number not in self._digests:
            self._digests[number] = xxhash.xxh3_128_digest(block)
        return bytes(block[offset : offset + stop - start])

    def record(self, kind: str, path: str) -> FileRead:
        is_whole = len(self._digests) == len(_blocks(self.entry.size))
        digest = _digest(self.entry.size, self._digests)
        return FileRead(kind, path, self.entry.stamp, digest, () if is_whole else sorted(self._digests))


def digest_of(data: bytes) -> str:
    """Of a file that was read whole."""
    view = memoryview(data)
    blocks = {number: view[number * BLOCK_BYTES :][:BLOCK_BYTES] for number in _blocks(len(data))}
    return _digest(len(data), {number: xxhash.xxh3_128_digest(block) for number, block in blocks.items()})


def digest_of_stream(stream: IO[bytes], beat: Callable[[], None]) -> str:
    digest, _ = xxhash.xxh3_128(), stream.seek(0)
    while block := stream.read(BLOCK_BYTES):
        beat()
        digest.update(block)
    return digest.hexdigest()


def digest_now(read: FileRead, location: Location, entry: Entry) -> str:
    """Of the same blocks, as the file has them now."""
    file = DigestedFile(entry, location.read, BLOCK_BYTES * (1 if read.blocks else BLOCKS_AT_ONCE))
    for start in (number * BLOCK_BYTES for number in read.blocks or _blocks(entry.size)):
        if start < entry.size:
            file.read(start, start)
    return file.record(read.kind, read.path).digest


def _blocks(size: int) -> range:
    return range(-(-size // BLOCK_BYTES))


def _digest(size: int, blocks: Mapping[int, bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join([b"%d " % size, *(blocks[number] for number in sorted(blocks))]))
