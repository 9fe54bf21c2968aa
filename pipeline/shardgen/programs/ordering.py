"""Bringing together the rows of a shard that use the same media, which is then decoded and encoded once."""

from collections.abc import Hashable, Iterable, Iterator

from shardgen.inputs.content import Content
from shardgen.inputs.rows import Row
from shardgen.programs.driver import Pause
from shardgen.types.media import MediaRef

# Rows are held up to this much. With paths that is a whole shard, and equal inline bytes count once.
HELD_BYTES = 128 << 20
ROW_BYTES = 1024


def by_media(rows: Iterable[Row | Pause]) -> Iterator[Row | Pause]:
    """Yields the rows with the same media together, at the first one's position, also when reading fails."""
    groups: dict[Hashable, list[Row | Pause]] = {}
    contents: dict[str | bytes, str | bytes] = {}  # one copy of each
    held = 0
    try:
        for row in rows:
            media = row.media if isinstance(row, Row) else []
            if not media and not groups:
                yield row
                continue
            found = [file.content for ref in media for file in ref.files if file.content]
            held += ROW_BYTES + row.held_bytes
            if isinstance(row, Row) and isinstance(content := row.content, Content):
                size = sum(len(one) for one in found if one not in contents or content.turns or media[0].frames)
                loose = [_shared(ref, contents) for ref in content.loose]
                row.content, held = content._replace(loose=loose), held + size
            groups.setdefault(tuple(map(hash, found)) or object(), []).append(row)  # a clash costs only a worse order
            if held > HELD_BYTES:
                contents, held = {}, 0
                yield from _emptied(groups)
    except Exception:
        yield from _emptied(groups)
        raise
    contents.clear()
    yield from _emptied(groups)


def _shared(ref: MediaRef, contents: dict[str | bytes, str | bytes]) -> MediaRef:
    return ref._replace(data=contents.setdefault(ref.data, ref.data)) if isinstance(ref.data, str | bytes) else ref


def _emptied(groups: dict[Hashable, list[Row | Pause]]) -> Iterator[Row | Pause]:
    waiting = list(groups.values())[::-1]
    groups.clear()
    while waiting:
        yield from waiting.pop()
