"""Bringing together the rows of a shard that use the same media, which is then decoded and encoded once."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from shardgen.errors import InvalidRowError
from shardgen.prepare.conversation import build_conversation
from shardgen.prepare.decoded import content_of
from shardgen.records import MEDIA_FIELDS, Item, Request

# Rows are held up to this much. With paths that is a whole shard, and equal inline bytes count once.
HELD_BYTES = 128 << 20
ROW_BYTES = 1024


def by_media(items: Iterable[Item]) -> Iterator[Item]:
    """Yields the items with the same media together, at the first one's position, also when reading fails."""
    groups: dict[Hashable, list[Item]] = {}
    held = 0
    try:
        for item in items:
            media, size = _media_of(item.request) if isinstance(item.request, Request) else ((), 0)
            if not media and not groups:
                yield item
                continue
            group = groups.setdefault(media or item.key, [])
            if (
                group
                and isinstance(first := group[0].request, Request)
                and isinstance(request := item.request, Request)
            ):
                cells = {name: getattr(first, name) for name in MEDIA_FIELDS}
                same = {name: cell for name, cell in cells.items() if getattr(request, name) == cell}
                item = item._replace(request=replace(request, **same))
                size *= bool(request.messages) or len(same) < len(cells)  # else it holds no copy of its own
            group.append(item)
            held += ROW_BYTES + item.held_bytes + size
            if held > HELD_BYTES:
                yield from _emptied(groups)
                held = 0
    except Exception:
        yield from _emptied(groups)
        raise
    yield from _emptied(groups)


def _emptied(groups: dict[Hashable, list[Item]]) -> Iterator[Item]:
    waiting = list(groups.values())[::-1]
    groups.clear()
    while waiting:
        yield from waiting.pop()


def _media_of(request: Request) -> tuple[tuple[int, ...], int]:
    """A key for its pictures and clips, and their inline bytes. A clash of keys costs only a worse order."""
    if not (request.image or request.images or request.video or request.videos or request.messages):
        return (), 0
    try:
        conversation = build_conversation(request, "any", None)
    except InvalidRowError:
        return (), 0
    contents = [content for part in conversation.media() for _, value in part.files if (content := content_of(value))]
    return tuple(map(hash, contents)), sum(map(len, contents))
