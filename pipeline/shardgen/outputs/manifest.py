"""The manifest: which job an output folder holds, and each shard's number and rows.

It is a log of numbered entries, each written only if its number is free. Workers that start together therefore agree
on one history, and nothing that a later entry says renumbers a shard.
"""

import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from shardgen.errors import BadJobError
from shardgen.inputs.files import InputFile
from shardgen.inputs.formats import form_of
from shardgen.inputs.media_shards import MediaShard
from shardgen.inputs.members import NO_MEMBERS, Members, digest_of
from shardgen.migration import job_fields
from shardgen.outputs.fingerprint import JobRecord
from shardgen.outputs.folder import OutputFolder
from shardgen.stores.location import Location, map_requests

FORMAT_VERSION = 2


class Shard(NamedTuple):
    number: int
    source: str
    start: int  # rows of the source
    stop: int
    is_counted: bool = True  # a tar is one shard, whose `stop` is an estimate

    @property
    def rows(self) -> int:
        return self.stop - self.start


class ShardedFile(NamedTuple):
    """The manifest's entry for one input file or media shard."""

    signature: str
    shards: list[Shard]
    members: Members = NO_MEMBERS  # of a media shard

    @property
    def rows(self) -> int:
        return self.shards[-1].stop

    @property
    def is_counted(self) -> bool:
        return self.shards[-1].is_counted

    @property
    def exact_rows(self) -> int | None:
        return self.rows if self.is_counted else None


def shard_name(source: str, start: int) -> str:
    """Returns a file name that is readable, sorts in row order, and is unique to the shard."""
    stem = re.sub(r"[^A-Za-z0-9-]+", "_", source.rpartition(".")[0] or source)[-100:].strip("_-")
    return f"{stem or 'shard'}-{hashlib.sha256(source.encode()).hexdigest()[:12]}-{start:010}"


@dataclass
class Manifest:
    """The job and its shards, as the manifest's entries add up. Every run reads it, and appends its changes."""

    entries: int = 0
    format: int = 1  # the highest that an entry has needed
    job: JobRecord | None = None
    inputs: list[str] = field(default_factory=list)  # as the latest run gave them
    roots: dict[str, str] = field(default_factory=dict)  # an input root -> its label in `source`
    media_roots: list[str] = field(default_factory=list)  # that any run was given
    pinned: dict[str, str] = field(default_factory=dict)  # a hub input that is streamed -> its root, with a commit
    location: str = ""  # of this folder, in the latest run
    files: dict[str, ShardedFile] = field(default_factory=dict)  # by source
    next_number: int = 0
    borders: tuple[int, ...] = ()  # the next number after each entry that added shards

    @classmethod
    def read(cls, output: OutputFolder) -> "Manifest":
        manifest, locations = cls(), [file.location for file in output.files("manifest")]
        contents = map_requests(output.read_json, locations, output.location)
        versions = [content.get("format") for content in contents if isinstance(content, dict)]
        if newer := [version for version in versions if isinstance(version, int) and version > FORMAT_VERSION]:
            raise BadJobError(
                f"output {output.location} has format {newer[-1]}, and this shardgen reads only up to format "
                f"{FORMAT_VERSION}; upgrade it"
            )
        for location, content in zip(locations, contents, strict=True):
            expected = manifest._next_location(output)
            if location != expected or not isinstance(content, dict) or content.pop("sha256", "") != _digest(content):
                raise BadJobError(f"{expected} is missing or damaged; restore it, or choose another --output")
            manifest._apply(content, output)
        return manifest

    @property
    def shards(self) -> list[Shard]:
        return sorted(shard for sharded_file in self.files.values() for shard in sharded_file.shards)

    @property
    def forms(self) -> dict[str, set[str]]:
        """By input root: the forms of file that the job has taken from it."""
        by_length, forms = sorted(self.roots, key=lambda root: -len(self.roots[root])), dict[str, set[str]]()
        for source, file in self.files.items():
            for name in file.members.examples or [source]:
                for root in islice((root for root in by_length if name.startswith(self.roots[root])), 1):
                    forms.setdefault(root, set()).add(form_of(name.rpartition("/")[2]))
        return forms

    @property
    def files_digest(self) -> str:
        return _digest({source: [file.signature, file.shards] for source, file in self.files.items()})[:32]

    def copy(self) -> "Manifest":
        return replace(self, files=dict(self.files))

    def add_file(self, file: InputFile, shard_rows: int) -> None:
        """Gives a new file its shards. One whose length has changed keeps those that still start inside it."""
        old = self.files[file.source].shards if file.source in self.files else []
        if not file.is_counted:
            self.files[file.source] = ShardedFile(
                file.signature, old or [Shard(self.next_number, file.source, 0, file.rows, False)]
            )
            self.next_number += not old
            return
        shards = [shard for shard in old if shard.start < max(1, file.rows)]
        if shards and shards[-1].stop != file.rows:
            last = shards[-1]
            shards[-1] = last._replace(stop=min(file.rows, last.start + max(last.rows, shard_rows)))
        for start in range(shards[-1].stop, file.rows, shard_rows) if shards else range(0, file.rows or 1, shard_rows):
            shards.append(Shard(self.next_number, file.source, start, min(file.rows, start + shard_rows)))
            self.next_number += 1
        self.files[file.source] = ShardedFile(
            file.signature, shards, file.members if isinstance(file, MediaShard) else NO_MEMBERS
        )

    def append(self, wanted: "Manifest", output: OutputFolder) -> bool:
        """Writes the entry that turns this into `wanted`. False if another worker has written one first."""
        entry = dict(self._differences(wanted))
        if entry:
            has_members = any("members_digest" in (file or ()) for file in entry.get("files", {}).values())
            entry = {"format": FORMAT_VERSION if has_members or "pinned" in entry else 1, **entry}
            changed = (wanted.files[source].members for source, file in entry.get("files", {}).items() if file)
            map_requests(partial(_store, output), list(filter(None, changed)), output.location)
            try:
                output.write_json(self._next_location(output), entry | {"sha256": _digest(entry)}, replace=False)
            except FileExistsError:
                return False
        wanted.entries = self.entries + bool(entry)
        return True

    def latest(self, output: OutputFolder) -> "Manifest":
        return Manifest.read(output) if self._next_location(output).stat() else self

    def _next_location(self, output: OutputFolder) -> Location:
        return output.metadata_folder / "manifest" / f"{self.entries:08}.json"

    def _differences(self, wanted: "Manifest") -> Iterator[tuple[str, Any]]:
        if wanted.job and wanted.job != self.job:
            yield "job", asdict(wanted.job)
        if (wanted.inputs, list(wanted.roots.items())) != (self.inputs, list(self.roots.items())):
            yield from {"inputs": wanted.inputs, "roots": wanted.roots}.items()
        if wanted.media_roots != self.media_roots:
            yield "media_roots", wanted.media_roots
        if wanted.pinned != self.pinned:
            yield "pinned", wanted.pinned
        if wanted.location != self.location:
            yield "location", wanted.location
        files: dict[str, Any] = dict.fromkeys(sorted(self.files.keys() - wanted.files.keys()))
        for source, sharded_file in wanted.files.items():
            if sharded_file != self.files.get(source):
                ranges = [[shard.number, shard.start, shard.stop] for shard in sharded_file.shards]
                files[source] = {"signature": sharded_file.signature, "shards": ranges}
                if members := sharded_file.members:
                    files[source] |= {"members_digest": members.digest, "examples": members.examples}
                files[source] |= {} if sharded_file.is_counted else {"estimated": True}
        if (borders := _up_to(wanted.borders, wanted.next_number)) != _up_to(self.borders, wanted.next_number):
            yield "borders", list(borders)  # the numbering has started over
        if files:
            yield from {"files": files, "next_number": wanted.next_number}.items()

    def _apply(self, entry: dict[str, Any], output: OutputFolder) -> None:
        self.entries, self.format = self.entries + 1, max(self.format, entry.get("format", 1))
        self.job = JobRecord(**job_fields(entry)) if "job" in entry else self.job
        self.inputs, self.roots = entry.get("inputs", self.inputs), entry.get("roots", self.roots)
        self.media_roots = entry.get("media_roots", self.media_roots)
        self.location, self.pinned = entry.get("location", self.location), entry.get("pinned", self.pinned)
        self.next_number = entry.get("next_number", self.next_number)
        self.borders = _up_to(entry.get("borders", self.borders), self.next_number)
        for source, sharded_file in entry.get("files", {}).items():
            if sharded_file is None:
                del self.files[source]
            else:
                shards = [
                    Shard(number, source, start, stop, not sharded_file.get("estimated"))
                    for number, start, stop in sharded_file["shards"]
                ]
                signature, members = sharded_file["signature"], NO_MEMBERS
                if digest := sharded_file.get("members_digest"):
                    load = partial(_read_members, output, digest)
                    members = Members(digest, signature, shards[-1].stop, sharded_file["examples"], load)
                elif inline := sharded_file.get("members"):  # as format 1 has them
                    members = Members.of(partial(dict, inline))
                self.files[source] = ShardedFile(signature, shards, members)


def _members_location(output: OutputFolder, digest: str) -> Location:
    return output.metadata_folder / "members" / f"{digest}.json"


def _store(output: OutputFolder, members: Members) -> None:
    """From then on they are read from there, which frees the listing that they came from."""
    output.put(_members_location(output, members.digest), io.BytesIO(members.content))
    members.load = partial(_read_members, output, members.digest)


def _read_members(output: OutputFolder, digest: str) -> dict[str, int]:
    pairs = output.read_json(location := _members_location(output, digest))
    if digest_of(json.dumps(pairs).encode()) != digest:
        raise BadJobError(f"{location} is missing or damaged; restore it, or choose another --output")
    return dict(pairs)


def _up_to(borders: Sequence[int], next_number: int) -> tuple[int, ...]:
    return *(border for border in borders if border < next_number), next_number


def _digest(entry: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(entry, sort_keys=True).encode()).hexdigest()
