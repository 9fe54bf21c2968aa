"""Small files in which runs tell of themselves: that one is under way, and which rows were at work when one died."""

import math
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
# So many suspects run one at a time. More go in groups first, as a GPU would take many minutes over a batch of them.
MAX_GROUP = 32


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

    group_sizes: dict[tuple[int, int], int] = field(default_factory=dict)  # how many suspects each may run among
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
    """A row is guilty when it was alone in two deaths, or alone in one and at work in two more.

    One death is enough where it names its row for certain.
    """
    suspicions = Suspicions()
    deaths: Counter[tuple[int, int]] = Counter()
    alone: dict[tuple[int, int], list[CrashNote]] = {}
    fewest: dict[tuple[int, int], int] = {}  # that were at work in any of its deaths
    suspects: set[tuple[int, int]] = set()
    for note in notes:
        preparing, running = (
            {(shard, row) for shard, row in rows if shard in tags and note.tags.get(str(shard)) == tags[shard]}
            for rows in (note.preparing, note.running)
        )
        deaths.update(preparing | running)
        # Decoders are the likelier cause, and have far fewer rows. The model's rows get the benefit of one doubt.
        suspects |= preparing if note.preparing else running
        at_work = len(note.preparing) + len(running)
        fewest |= {row: min(fewest.get(row, at_work), at_work) for row in running} | dict.fromkeys(preparing, 1)
        if len(note.preparing) + len(note.running) == 1:
            for row in preparing | running:
                alone.setdefault(row, []).append(note)
    for row in suspects | {row for row, count in deaths.items() if count > 1}:
        suspicions.group_sizes[row] = 1 if fewest[row] <= MAX_GROUP else min(MAX_GROUP, math.isqrt(fewest[row]))
    for row, own in alone.items():
        if len(own) > 1 or deaths[row] > (1 if own[0].certain else 2):
            suspicions.guilty[row] = max(own, key=lambda note: note.certain).cause
    return suspicions
