"""Going back to the input for the prompts and media of the rows that are shown."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from shardgen.errors import InvalidRowError, JobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.files import InputFile, RowReader, inspect_file
from shardgen.inputs.media_shards import media_shard_of
from shardgen.inputs.rows import Row, rows_in
from shardgen.inputs.sources import FoundFile, locations_of
from shardgen.inputs.steps import PART, PART_ATTRIBUTES
from shardgen.outputs.changed_media import ChangedMedia
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.programs.conversation import build_conversation
from shardgen.programs.precedence import resolve
from shardgen.programs.row_values import filled_template
from shardgen.tools.published import PublishedResults
from shardgen.tools.report.cards import Card, clipped
from shardgen.tools.report.media import ShownMedia, identity, thumbnail
from shardgen.types.answer import FAILED, Failure
from shardgen.types.media import MediaRef
from shardgen.types.params import GenerationParams

MAX_MEDIA = 3
READING_S = 120


def add_inputs(published: PublishedResults, cards: Sequence[Card]) -> int:
    """Returns the number of cards whose input was not read, as it is gone, changed or too slow to reach."""
    columns, give_up = published.columns, time.monotonic() + READING_S
    cache, reader, missed = published.cache, RowReader(), len(cards)
    changed_media = ChangedMedia(published.output, published.manifest, cache)
    # The sources of the page's first rows come first, in case the time runs out.
    order = {source: rank for rank, source in enumerate(dict.fromkeys(card.shard_source for card in cards))}
    for source, group in groupby(
        sorted(cards, key=lambda card: (order[card.shard_source], card.position)), lambda card: card.shard_source
    ):
        source_cards = list(group)
        with suppress(JobError, OSError):
            file = _opened(published, source, source_cards, columns, cache) if time.monotonic() < give_up else None
            for card in source_cards if file else ():
                is_changed = changed_media.among([(card.source, card.reads)])[0]
                if file and not is_changed and time.monotonic() < give_up:
                    for _, batch in reader.read(file, card.position, card.position + 1):
                        _fill(card, next(rows_in(batch, [0], file, columns)), published)
                        missed -= 1
    return missed


def _opened(
    published: PublishedResults, source: str, cards: Sequence[Card], columns: Columns, cache: VerificationCache
) -> InputFile | None:
    sharded_file = published.manifest.files[source]

    def found(name: str) -> Iterator[FoundFile]:
        for location in locations_of(name, published.manifest.roots, published.output.location):
            if entry := location.stat():
                yield FoundFile(location, entry, location.parent)

    if sharded_file.members:
        members, names, stores = sharded_file.members, {card.source for card in cards}, published.output.location.stores
        same = {name for name in names for file in found(name) if file.entry.size == members.get(name)}
        return (
            media_shard_of(source, members, names - same, published.manifest.roots, columns, stores) if same else None
        )
    opened = (inspect_file(file.location, file.entry, source, columns.read_options(cache)) for file in found(source))
    return next((file for file in opened if file.signature == sharded_file.signature), None)


def _fill(card: Card, row: Row, published: PublishedResults) -> None:
    if isinstance(row.content, Failure):
        return
    row.part = {name: f"{{{PART}.{name}}}" for name in PART_ATTRIBUTES}  # a prompt is shown once for all parts
    job, prompts = published.job, dict[str, str]()
    for name, step in published.columns.graph.steps.items():
        with suppress(InvalidRowError):
            if prompt := filled_template(step, row, card.values.get("prompt_index") or 0, None):
                prompts[name] = prompt
    card.prompts = {name: clipped(prompt) for name, prompt in prompts.items() if name}
    try:
        shown = GenerationParams(prompt=job.settings["prompt"], media_placeholders=job.media_placeholders)
        params = resolve(shown, options={"continue_final_message": row.options.get("continue_final_message")})
        conversation = build_conversation(
            row.content, params, prompts.get("", "any") if published.columns.has_templates else None
        )
    except InvalidRowError:
        return
    turns = [(turn.role, "".join(turn.texts)) for turn in conversation.turns]
    card.prompt = clipped(turns[0][1] if len(turns) == 1 else "\n".join(f"{role}: {text}" for role, text in turns))
    _add_media(card, conversation.media(), published)
    _add_part_pictures(card, conversation.media(), published)


def _add_part_pictures(card: Card, refs: Sequence[MediaRef], published: PublishedResults) -> None:
    """A part that failed may be one that hangs its decoder."""
    splits_clips = any(map(published.job.settings.get, ("split", "sound")))
    for shown in (shown for shown in card.parts if shown.status not in FAILED):
        part = shown.part
        kinds = ("document", "image") if part.page else ("video", "audio") if splits_clips else ("audio",)
        if ref := next((ref for kind in kinds for ref in refs if ref.modality == kind), None):
            ref = ref._replace(page=part.page) if part.page else ref.between(part.start or 0, part.end or 0)
            shown.thumbnail = thumbnail(ref, published.reach(ref.folder))


def _add_media(card: Card, refs: Sequence[MediaRef], published: PublishedResults) -> None:
    # The media of a row with no answer may kill a process, or be what the job was told to leave alone.
    has_answer = any(answer["status"] not in (*FAILED, "skipped") for answer in card.values["answers"])
    for ref in refs[:MAX_MEDIA]:
        reach = published.reach(ref.folder)
        media = card.media.setdefault(identity(ref), ShownMedia.of(ref, reach))
        if not (media.thumbnail or card.parts) and (has_answer or card.values["cause"] == "context_length"):
            media.thumbnail = thumbnail(ref, reach)
