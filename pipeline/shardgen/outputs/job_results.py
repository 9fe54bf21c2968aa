"""A job's published results, opened for reading: by an export, by a report, or as another job's input."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress

from shardgen.errors import BadJobError, counted
from shardgen.inputs.columns import Columns
from shardgen.inputs.discovery import input_roots
from shardgen.inputs.files import InputFile, ReadOptions, RowReader, inspect_file, parse_schema
from shardgen.inputs.hub import is_hub_name
from shardgen.inputs.sources import FoundFile, locations_of
from shardgen.migration import reads_as_tables
from shardgen.outputs.changed_media import ChangedMedia
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.joining import SIGNATURE_PREFIX, join
from shardgen.outputs.manifest import Manifest
from shardgen.outputs.results import SavedFile
from shardgen.outputs.state import OutputState, ShardState, outdated_metadata
from shardgen.outputs.verification_cache import VerificationCache
from shardgen.stores.base import Entry
from shardgen.stores.location import Location, Stores, map_requests


class JobResults:
    """The results that an output folder has at this moment, in the job's order, and the way back to their inputs."""

    def __init__(self, output: OutputFolder) -> None:
        self.cache = VerificationCache(output, read_only=True)
        output_state = OutputState.read(output, self.cache)
        if (job := output_state.manifest.job) is None:
            raise BadJobError(f"{output.location} holds no job; give the --output of a run")
        self.output, self.manifest, self.job, self.schema = output, output_state.manifest, job, parse_schema(job.schema)
        saved = (state.published for state in output_state.states.values())
        self.saved = [file for file in saved if file and job.made(file.metadata)]
        self.rows = sum(file.metadata.rows for file in self.saved)
        self.rows_missing = sum(state.rows for state in output_state.states.values()) - self.rows
        self.changed_media = ChangedMedia(output, self.manifest, self.cache)
        # One that has read a shard of a text file is already at the start of the next.
        self.idle_readers: list[RowReader] = []
        self._inputs: dict[str, InputFile] = {}

    @cached_property
    def columns(self) -> Columns:
        stores = self.output.location.stores
        roots = input_roots(self.manifest.inputs, self.manifest.roots, stores)
        columns = replace(Columns.of(self.job.settings, self.job.rules), roots=roots)
        return with_earlier_jobs(columns, self.manifest, stores)

    @cached_property
    def by_name(self) -> dict[str, SavedFile]:
        return {saved.file.entry.name: saved for saved in self.saved}

    @property
    def missing(self) -> str:
        """The rows without a result, in words."""
        is_exact = all(file.is_counted for file in self.manifest.files.values())
        return ("" if is_exact else "about ") + counted(self.rows_missing, "row")

    def lineage(self) -> Iterator["JobResults"]:
        """This job, and every job whose results have gone into it."""
        yield self
        for folder in _joined_folders(self.manifest, self.output.location.stores):
            with suppress(BadJobError):
                yield from JobResults(OutputFolder(folder)).lineage()

    def input_of(self, source: str) -> InputFile:
        """A table or a tar that the job has read, as it is now."""
        if source not in self._inputs:
            places = locations_of(source, self.manifest.roots, self.output.location)
            found = next(((place, entry) for place in places if (entry := place.stat())), None)
            if found is None:
                raise self.gone(places[0] if places else source)
            self._inputs[source] = inspect_file(*found, source, self._read_options)
        return self._inputs[source]

    def require_same_input(self, saved: SavedFile) -> None:
        """Reads the shard's rows of the input, unless the file's size and time show that they are the same."""
        source, start = saved.metadata.source, saved.metadata.start
        shard = next(shard for shard in self.manifest.files[source].shards if shard.start == start)
        if outdated_metadata(file := self.input_of(source), [ShardState(shard, saved)], self.cache):
            raise BadJobError(self.changed(file.location))

    def changed(self, location: Location) -> str:
        return (
            f"{location} has changed since the job in {self.output.location} read it; restore it, or run that job "
            "again with --overwrite"
        )

    def gone(self, location: Location | str) -> BadJobError:
        return BadJobError(
            f"{location} is no longer where the job in {self.output.location} read it. If it has moved, run that job "
            "again with the new --input, which redoes nothing"
        )

    @cached_property
    def _read_options(self) -> ReadOptions:
        return self.columns.read_options(self.cache)


class EarlierJobs:
    """The output folders that a job reads as rows with their media, and not as plain Parquet."""

    def __init__(self, folders: Iterable[Location], columns: Columns) -> None:
        self._folders, self._columns = set(folders), columns
        self._opened: dict[Location, JobResults] = {}

    def files_in(self, folder: Location, output: Location) -> list[FoundFile] | None:
        if folder not in self._folders:
            return None
        results = self._opened[folder] = JobResults(OutputFolder(folder))
        if any(job.output.location.resolved() == output for job in results.lineage()):
            raise BadJobError(f"input {folder} needs the results in the output folder; choose another --output")
        if results.rows_missing:
            raise BadJobError(f"input {folder} is a job that has no result yet for {results.missing}; finish it first")
        if not any(saved.metadata.counts.get("ok") for saved in results.saved):
            raise BadJobError(f"input {folder} is a job that has no ok rows; `shardgen status` says why")
        return [FoundFile(*saved.file, folder) for saved in results.saved]

    def open(self, location: Location, entry: Entry, source: str) -> InputFile | None:
        if (folder := location.parent) not in self._folders:
            return None
        results = self._opened.get(folder)
        if not (results and (saved := results.by_name.get(entry.name)) and saved.file.entry == entry):
            results = self._opened[folder] = JobResults(OutputFolder(folder))
        if not (saved := results.by_name.get(entry.name)):
            raise BadJobError(f"input {location} is damaged, or is no result of the job in its folder; run that again")
        return join(results, saved, ["ok"], source, self._columns)


def with_earlier_jobs(columns: Columns, manifest: Manifest, stores: Stores, inputs: Collection[str] = ()) -> Columns:
    """`manifest` has the files that the job has taken, whose reading is settled. `inputs` may add other jobs."""
    folders = _joined_folders(manifest, stores)
    tables = {source: file.signature for source, file in manifest.files.items() if not _is_joined(file.signature)}

    def is_new_job(folder: Location) -> bool:
        with suppress(BadJobError):  # listing the inputs says what is wrong
            if (output := OutputFolder(folder)).files("manifest"):
                sizes = {file.entry.name: file.entry.size for file in output.results()}
                return not reads_as_tables(sizes, manifest.roots.get(str(folder)), tables)
        return False

    # No job writes to a web server.
    places = [stores.at(text) for text in inputs if not is_hub_name(text)]
    if places := [place for place in places if not place.origin.startswith("http")]:
        folders |= set(compress(places, map_requests(is_new_job, places, places[0])))
    return replace(columns, earlier_jobs=EarlierJobs(folders, columns)) if folders else columns


def _joined_folders(manifest: Manifest, stores: Stores) -> set[Location]:
    sources = (source for source, file in manifest.files.items() if _is_joined(file.signature))
    return {place.parent for source in sources for place in locations_of(source, manifest.roots, stores.at("/"))[:1]}


def _is_joined(signature: str) -> bool:
    return signature.startswith(SIGNATURE_PREFIX)
