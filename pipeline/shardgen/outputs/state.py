"""What an output folder holds for each shard, and whether that still answers the input."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from shardgen.errors import BadJobError
from shardgen.inputs.files import InputFile, RowReader, inspect_file, parse_schema
from shardgen.inputs.hashing import RowHash
from shardgen.inputs.readers.parquet import read_batches
from shardgen.inputs.readers.tar import DamagedTarError
from shardgen.outputs.answers import PARTS, column_of
from shardgen.outputs.folder import ListedFile, OutputFolder
from shardgen.outputs.manifest import Manifest, Shard, shard_name
from shardgen.outputs.results import UNCOUNTED, FileMetadata, SavedFile, read_metadata, read_results
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.stores.location import Location, map_requests
from shardgen.types.answer import FAILED


@dataclass
class ShardState:
    """The result file and the checkpoints that one shard has."""

    shard: Shard
    published: SavedFile | None = None
    checkpoints: list[SavedFile] = field(default_factory=list)
    stale: dict[Location, set[int]] = field(default_factory=dict)  # by saved file: the rows whose media has changed

    @property
    def saved(self) -> list[SavedFile]:
        return [self.published, *self.checkpoints] if self.published else self.checkpoints

    @property
    def published_rows(self) -> int:
        return self.published.metadata.rows if self.published else 0

    @property
    def complete(self) -> bool:
        return self.published is not None and self.published_rows == self.rows

    @property
    def rows(self) -> int:
        """The shard's. Until a tar has been read to its end, an estimate that is above what was read."""
        if self.shard.is_counted:
            return self.shard.rows
        if counts := [metadata.input_rows for _, metadata in self.saved if metadata.input_rows != UNCOUNTED]:
            return counts[0]
        return max([self.shard.rows, *(metadata.rows + 1 for _, metadata in self.saved)])

    def remove(self, condition: Callable[[FileMetadata], bool]) -> list[ListedFile]:
        removed = [saved for saved in self.saved if condition(saved.metadata)]
        self.published = None if self.published in removed else self.published
        self.checkpoints = [saved for saved in self.checkpoints if saved not in removed]
        return [saved.file for saved in removed]

    def remove_obsolete_checkpoints(self) -> list[ListedFile]:
        """Removes checkpoints whose rows were published by a worker that died before it could delete them."""
        if self.published is None:
            return []
        published = self.published.metadata
        return self.remove(
            lambda other: other is not published and other.rows <= published.rows and other.round <= published.round
        )

    def counts(self, rows: int | None = None) -> Counter[str]:
        """By status: the published rows, and those that only checkpoints hold, among the shard's first `rows`."""
        low, high = (self.shard.start + count for count in (self.published_rows, rows or self.rows))
        statuses: dict[int, str] = {}
        for file, _ in (one for one in self.checkpoints if low < high and not one.has_only_parts):
            with suppress(BadJobError):  # another worker has deleted it
                for _, batch in read_batches(file.location, file.entry, columns=["row", "status"]):
                    statuses |= zip(*(column.to_pylist() for column in batch.columns), strict=True)
        checkpointed = Counter(status for row, status in statuses.items() if low <= row < high)
        return checkpointed + Counter(self.published.metadata.counts if self.published else {})


@dataclass
class OutputState:
    """An output folder's files, sorted by shard. Resuming, `status`, `report` and `export` start from this."""

    manifest: Manifest
    states: dict[int, ShardState]  # by shard number
    damaged: list[ListedFile] = field(default_factory=list)
    orphans: list[ListedFile] = field(default_factory=list)  # written by shardgen, but for no shard in the manifest
    foreign: list[ListedFile] = field(default_factory=list)  # not written by shardgen under that name

    @property
    def has_results_to_keep(self) -> bool:
        """False if nothing is saved, or if an unfinished job has saved only failures."""
        states = self.states.values()
        counts = [metadata.counts for state in states for _, metadata in state.saved]
        has_answers = any(status not in FAILED for by_status in counts for status in by_status)
        has_answers |= any(saved.has_only_parts for state in states for saved in state.checkpoints)
        if has_answers or (any(counts) and all(state.complete for state in states)):
            return True
        # A row has its worst answer's status, and its other answers or parts may be good.
        asks = list(job.asks) if (job := self.manifest.job) else []
        has_parts = job is not None and bool(job.schema) and PARTS in parse_schema(job.schema).names
        results = (result for state in states for saved in state.saved for _, result in read_results(saved))
        with suppress(BadJobError):  # another worker has just replaced a file
            return (len(asks) > 1 or has_parts) and any(
                result.values[column_of("generated_text", ask)] is not None for result in results for ask in asks
            )
        return True

    def states_of(self, source: str) -> list[ShardState]:
        sharded_file = self.manifest.files.get(source)
        return [self.states[shard.number] for shard in sharded_file.shards] if sharded_file else []

    @classmethod
    def read(cls, output: OutputFolder, cache: VerificationCache, trust_cache: bool = True) -> "OutputState":
        # Checkpoints become results, and results follow their manifest entry. So in this order nothing is missed.
        checkpoints, results, manifest = output.files("checkpoints"), output.results(), Manifest.read(output)
        found = cls(manifest, {shard.number: ShardState(shard) for shard in manifest.shards})
        by_name = {shard_name(state.shard.source, state.shard.start): state for state in found.states.values()}

        def metadata_of(file: ListedFile) -> FileMetadata | None:
            if trust_cache and (known := cache.get(_result_fact(file))):
                return FileMetadata(**known)
            metadata = read_metadata(file)
            if metadata and file.location.parent == output.location:
                cache_metadata(cache, SavedFile(file, metadata))
            return metadata

        files = [*results, *checkpoints]
        for number, (file, metadata) in enumerate(
            zip(files, map_requests(metadata_of, files, output.location), strict=True)
        ):
            is_result = number < len(results)
            name = file.entry.name.removesuffix(".parquet") if is_result else file.entry.name.partition(".")[0]
            is_ours = metadata is not None and shard_name(metadata.source, metadata.start) == name
            if name not in by_name:
                (found.orphans if is_ours else found.foreign if is_result else []).append(file)
            elif not (metadata and is_ours):
                if (now := file.location.stat()) and now.size == file.entry.size:  # or a worker has just replaced it
                    found.damaged.append(file)
            elif is_result:
                by_name[name].published = SavedFile(file, metadata)
            else:
                by_name[name].checkpoints.append(SavedFile(file, metadata))
        return found


def cache_metadata(cache: VerificationCache, saved: SavedFile) -> None:
    cache.add(_result_fact(saved.file), asdict(saved.metadata))


def is_verified(metadata: FileMetadata, stamp: str, rows: int | None, cache: VerificationCache) -> bool:
    """Whether the input, at this stamp, is known to have this length and the rows that the results came from."""
    is_same = metadata.input_stamp == stamp and rows in (None, metadata.input_rows)
    return is_same or bool(cache.get(_input_fact(metadata, stamp, rows)))


def outdated_metadata(file: InputFile, states: Sequence[ShardState], cache: VerificationCache) -> list[FileMetadata]:
    """Finds the results whose input rows have changed. It reads only rows that are not verified yet."""
    outdated = _differing(file, states, cache)
    # Earlier releases read every text file that was not UTF-8 in one of these, and took the digest of that.
    is_code_page = ":" in file.layout.dialect.get("encoding", "")
    for encoding in ("cp1252", "utf-8") if is_code_page and not file.read_options.scan.encoding else ():
        if outdated:
            options = file.read_options._replace(scan=replace(file.read_options.scan, encoding=encoding))
            outdated = _differing(inspect_file(file.location, file.entry, file.source, options), states, cache)
    return outdated


def _differing(file: InputFile, states: Sequence[ShardState], cache: VerificationCache) -> list[FileMetadata]:
    outdated, reader, stamp = [], RowReader(), file.entry.stamp
    for state in states:
        file_metadata = [
            metadata for _, metadata in state.saved if not is_verified(metadata, stamp, file.exact_rows, cache)
        ]
        rows, position = RowHash(), state.shard.start
        for metadata in sorted(file_metadata, key=lambda metadata: metadata.rows):
            stop, is_same = metadata.start + metadata.rows, False
            with suppress(DamagedTarError):
                for first, batch in (
                    reader.read(file, position, stop) if stop <= (file.exact_rows or stop) and file.rows else ()
                ):
                    rows.add(batch)
                    position = first + batch.num_rows
                # A tar that had been read to its end must not have grown.
                must_end = not file.is_counted and metadata.input_rows == stop
                has_more = must_end and any(reader.read(file, stop, stop + 1))
                is_same = position == stop and rows.matches(metadata.input_digest) and not has_more
            if is_same:
                cache.add(_input_fact(metadata, stamp, file.exact_rows))
            else:
                outdated.append(metadata)
    return outdated


def replaced_members(output_state: OutputState, media_shard: str, sizes: Mapping[str, int]) -> list[str]:
    """Returns a media shard's files that have another size now. It is for answers that have no digest of their file."""
    members = output_state.manifest.files[media_shard].members
    resized = {row: name for row, (name, size) in enumerate(members.items()) if sizes.get(name, size) != size}
    saved = [saved for state in output_state.states_of(media_shard) for saved in state.saved] if resized else []
    results = (pair for file in saved if not file.has_only_parts for pair in read_results(file))
    answered = {row for row, result in results if result.status not in FAILED and not result.reads}
    return [name for row, name in resized.items() if row in answered]


def _result_fact(file: ListedFile) -> str:
    return f"result {file.entry.name} {file.entry.stamp}"


def _input_fact(metadata: FileMetadata, stamp: str, rows: int | None) -> str:
    return f"input {metadata.source} {stamp} {rows} {metadata.start} {metadata.input_digest}"
