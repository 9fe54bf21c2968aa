"""Small files in which runs tell of themselves: that one is under way, and which rows were at work when one died."""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from shardgen.storage.output import OutputFolder, Part, map_requests
from shardgen.stores.location import Location

Note = TypeVar("Note")
LAST_RUN = "last-run.json"


@dataclass(frozen=True)
class RunNote:
    """Kept fresh while a run lasts, and deleted when it ends in good order."""

    written: float  # Unix time
    expires: float  # a run that has not written again by then is dead
    shards: Sequence[int] = ()  # under way
    rows_per_second: float = 0
    tokens_per_second: float = 0


@dataclass(frozen=True)
class CrashNote:
    """Written only on evidence: a death that a supervisor saw, memory running away, or a broken device."""

    cause: str
    certain: bool  # the process faulted or hung, as against being killed, which may have other reasons
    preparing: Sequence[Sequence[int]]  # [shard, row]
    running: Sequence[Sequence[int]]
    tags: Mapping[str, str]  # by shard: its input and settings then. If they change, the note no longer counts

    @property
    def rounds(self) -> set[int]:
        return {int(last) for tag in self.tags.values() if (last := tag.rpartition(" ")[2]).isdecimal()}


def crash_tag(fingerprint: str, input_signature: str, round: int) -> str:
    return f"{fingerprint} {input_signature} {round}"


@dataclass
class Suspicions:
    """By shard and row."""

    alone: set[tuple[int, int]] = field(default_factory=set)  # to be run with nothing beside them
    guilty: dict[tuple[int, int], str] = field(default_factory=dict)  # with the cause


def read_notes(output: OutputFolder, part: Part, kind: type[Note]) -> dict[Location, Note]:
    places = [file.place for file in output.files(part)]
    contents = zip(places, map_requests(output.read_json, places, output.place), strict=True)
    return {place: note for place, content in contents if (note := parse_note(content, kind))}


def latest_speed(output: OutputFolder) -> RunNote | None:
    """The newest note of a run that has answered rows, whether it ended, died or is under way."""
    last = parse_note(output.read_json(output.own / LAST_RUN), RunNote)
    timed = [note for note in (*read_notes(output, "running", RunNote).values(), last) if note and note.rows_per_second]
    return max(timed, key=lambda note: note.written, default=None)


def parse_note(content: Any, kind: type[Note]) -> Note | None:
    with suppress(TypeError):
        return kind(**content)
    return None


def write_crash_note(output: OutputFolder, note: CrashNote) -> Location:
    write_note(output, place := output.own / "crashes" / f"{uuid.uuid4().hex[:12]}.json", note)
    return place


def write_note(output: OutputFolder, place: Location, note: RunNote | CrashNote) -> None:
    output.write_json(place, asdict(note))


def weigh(notes: Sequence[CrashNote], tags: Mapping[int, str]) -> Suspicions:
    """A row is guilty when it was at work in two deaths and alone in a certain one, or alone in two of any kind."""
    suspicions = Suspicions()
    deaths: Counter[tuple[int, int]] = Counter()
    alone: dict[tuple[int, int], list[CrashNote]] = {}
    for note in notes:
        preparing, running = (
            {(shard, row) for shard, row in rows if shard in tags and note.tags.get(str(shard)) == tags[shard]}
            for rows in (note.preparing, note.running)
        )
        deaths.update(preparing | running)
        # Decoders are the likelier cause, and have far fewer rows. The model's rows get the benefit of one doubt.
        suspicions.alone |= preparing if note.preparing else running
        if len(note.preparing) + len(note.running) == 1:
            for row in preparing | running:
                alone.setdefault(row, []).append(note)
    suspicions.alone |= {row for row, count in deaths.items() if count > 1}
    for row, own in alone.items():
        if len(own) > 1 or (own[0].certain and deaths[row] > 1):
            suspicions.guilty[row] = max(own, key=lambda note: note.certain).cause
    return suspicions
