"""Small files that runs leave in the output folder: leases and crash records. Their field names are the format."""

import math
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from shardgen.outputs.folder import OutputFolder, Part
from shardgen.stores.location import Location, map_requests
from shardgen.types.answer import Failure

Record = TypeVar("Record")
Place = tuple[int, ...]  # a shard and a row, and for a part its index too
LAST_RUN = "last-run.json"
# Up to this many suspects run one at a time. More run in groups first, as a full batch singly would take too long.
MAX_GROUP = 32


@dataclass(frozen=True)
class LeaseRecord:
    """Renewed while a run lasts, and deleted when it ends normally."""

    written: float  # Unix time
    expires: float  # a run that has not written again by then is dead
    shards: Sequence[int] = ()  # under way
    rows_per_second: float = 0
    tokens_per_second: float = 0


@dataclass(frozen=True)
class CrashRecord:
    """The rows in flight when a worker crashed, hung, was running out of memory, or broke its device."""

    cause: str
    certain: bool  # the process faulted or hung, and was not just killed
    preparing: Sequence[Sequence[int]]  # each a `Place`
    running: Sequence[Sequence[int]]
    tags: Mapping[str, str]  # by shard: its input and settings then. If they change, the record no longer counts

    @property
    def rounds(self) -> set[int]:
        return {int(last) for tag in self.tags.values() if (last := tag.rpartition(" ")[2]).isdecimal()}


def crash_tag(fingerprint: str, input_signature: str, round: int) -> str:
    return f"{fingerprint} {input_signature} {round}"


@dataclass
class CrashSuspects:
    """The rows that may have crashed a worker, and those that are known to."""

    group_sizes: dict[Place, int] = field(default_factory=dict)  # how many suspects each may run among
    confirmed: dict[Place, str] = field(default_factory=dict)  # with the row's error

    @cached_property
    def parts(self) -> dict[Place, dict[int, int | Failure]]:
        """By row, and then by a part's index: how many suspects it may run among, or why it is given up."""
        found: dict[Place, dict[int, int | Failure]] = {}
        confirmed = {place: Failure("crash", cause) for place, cause in self.confirmed.items()}
        for place, value in (self.group_sizes | confirmed).items():
            if len(place) == 3:
                found.setdefault(place[:2], {})[place[2]] = value
        return found


def read_records(output: OutputFolder, part: Part, kind: type[Record]) -> dict[Location, Record]:
    locations = [file.location for file in output.files(part)]
    contents = zip(locations, map_requests(output.read_json, locations, output.location), strict=True)
    return {location: record for location, content in contents if (record := parse_record(content, kind))}


def latest_speed(output: OutputFolder) -> LeaseRecord | None:
    """Returns the newest lease of a run that has answered rows, whether it ended, died or is under way."""
    last = parse_record(output.read_json(output.metadata_folder / LAST_RUN), LeaseRecord)
    timed = [
        record
        for record in (*read_records(output, "running", LeaseRecord).values(), last)
        if record and record.rows_per_second
    ]
    return max(timed, key=lambda record: record.written, default=None)


def parse_record(content: Any, kind: type[Record]) -> Record | None:
    with suppress(TypeError):
        return kind(**content)
    return None


def write_crash_record(output: OutputFolder, record: CrashRecord) -> Location:
    write_record(output, location := output.metadata_folder / "crashes" / f"{uuid.uuid4().hex[:12]}.json", record)
    return location


def write_record(output: OutputFolder, location: Location, record: LeaseRecord | CrashRecord) -> None:
    output.write_json(location, asdict(record))


def find_suspects(records: Sequence[CrashRecord], tags: Mapping[int, str]) -> CrashSuspects:
    """A row is confirmed if it was alone in two crashes, or alone in one and in flight in two more.

    If the crash in which it was alone is `certain`, one more is enough.
    """
    suspects = CrashSuspects()
    crashes: Counter[Place] = Counter()
    alone: dict[Place, list[CrashRecord]] = {}
    fewest: dict[Place, int] = {}  # the fewest rows in flight in any of a row's crashes
    suspected: set[Place] = set()
    for record in records:
        preparing, running = (
            {(shard, *rest) for shard, *rest in rows if shard in tags and record.tags.get(str(shard)) == tags[shard]}
            for rows in (record.preparing, record.running)
        )
        crashes.update(preparing | running)
        # Media decoders are the likelier cause. If any was running, suspect the model's rows only the second time.
        suspected |= preparing if record.preparing else running
        count = len(record.preparing) + len(running)
        fewest |= {row: min(fewest.get(row, count), count) for row in running} | dict.fromkeys(preparing, 1)
        if len(record.preparing) + len(record.running) == 1:
            for row in preparing | running:
                alone.setdefault(row, []).append(record)
    for row in suspected | {row for row, count in crashes.items() if count > 1}:
        suspects.group_sizes[row] = 1 if fewest[row] <= MAX_GROUP else min(MAX_GROUP, math.isqrt(fewest[row]))
    for row, crashes_alone in alone.items():
        if len(crashes_alone) > 1 or crashes[row] > (1 if crashes_alone[0].certain else 2):
            suspects.confirmed[row] = max(crashes_alone, key=lambda record: record.certain).cause
    return suspects
