"""Going back to the input for the prompts and thumbnails of the rows that are shown."""

import base64
import io
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from PIL import Image

from shardgen.errors import InvalidRowError, JobError
from shardgen.prepare.conversation import build_conversation
from shardgen.prepare.images import load_image
from shardgen.prepare.media import Reach
from shardgen.prepare.video import load_video
from shardgen.records import Request
from shardgen.runner.report.sample import Card, clipped
from shardgen.storage.albums import album_of
from shardgen.storage.columns import Columns, requests_in
from shardgen.storage.export import Published
from shardgen.storage.inputs import InputFile, RowReader, inspect_file
from shardgen.storage.ledger import Ledger
from shardgen.storage.sources import FoundFile, places_of

THUMBNAIL_SIZE = (200, 200)
MOST_THUMBNAILS = 3
READING_S = 120


def add_inputs(published: Published, cards: Sequence[Card]) -> int:
    """Returns the number of cards whose input was not read, as it is gone, changed or too slow to reach."""
    columns, give_up = Columns.of(published.job.settings), time.monotonic() + READING_S
    ledger, reader, missed = Ledger(published.output, read_only=True), RowReader(), len(cards)
    # The sources with the first failures come first, in case the time runs out.
    order = {source: rank for rank, source in enumerate(dict.fromkeys(card.shard_source for card in cards))}
    for source, group in groupby(
        sorted(cards, key=lambda card: (order[card.shard_source], card.position)), lambda card: card.shard_source
    ):
        own = list(group)
        with suppress(JobError, OSError):
            file = _opened(published, source, own, columns, ledger) if time.monotonic() < give_up else None
            for card in own if file else ():
                if file and time.monotonic() < give_up:
                    for _, batch in reader.read(file, card.position, card.position + 1):
                        _fill(card, next(requests_in(batch, [0], file, columns)), published)
                        missed -= 1
    return missed


def _opened(
    published: Published, source: str, cards: Sequence[Card], columns: Columns, ledger: Ledger
) -> InputFile | None:
    cut = published.manifest.files[source]

    def found(name: str) -> Iterator[FoundFile]:
        for place in places_of(name, published.manifest.roots, published.output.place):
            if entry := place.stat():
                yield FoundFile(place, entry, place.parent)

    if cut.members:
        names = (card.values["source"] for card in cards)
        files = {name: file for name in names for file in found(name) if file.entry.size == cut.members.get(name)}
        return album_of(source, cut.members, files, columns) if files else None
    opened = (inspect_file(file.place, file.entry, source, columns.reading(ledger)) for file in found(source))
    return next((file for file in opened if file.signature == cut.signature), None)


def _fill(card: Card, request: Request | InvalidRowError, published: Published) -> None:
    if isinstance(request, InvalidRowError):
        return
    try:
        conversation = build_conversation(request, published.job.settings["prompt"], None)
    except InvalidRowError:
        return
    turns = [(turn.role, "".join(value for kind, value in turn.parts if kind == "text")) for turn in conversation.turns]
    card.prompt = clipped(turns[0][1] if len(turns) == 1 else "\n".join(f"{role}: {text}" for role, text in turns))
    # Such a row's media may kill a process, or be what the job was told to leave alone.
    if card.values["status"] in ("error", "oom") or (
        card.values["status"] == "invalid" and "context length" not in card.values["error"]
    ):
        return
    reach = Reach(published.output.place.stores.at(str(request.folder)))
    media = [(kind, value) for kind in ("image", "video") for value in conversation.values(kind)]
    for kind, value in media[:MOST_THUMBNAILS]:
        with suppress(InvalidRowError):
            image = (
                load_image(value, reach)
                if kind == "image"
                else Image.fromarray(load_video(value, reach, 1, 1).frames[0])
            )
            image.thumbnail(THUMBNAIL_SIZE)
            image.save(buffer := io.BytesIO(), "WEBP", quality=65)
            card.thumbnails.append(f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}")
