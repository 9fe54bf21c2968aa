"""The media files that a listing has found. They are kept in Arrow arrays, at about 100 bytes a file."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardgen.errors import escaped
from shardgen.inputs.sidecars import with_sidecar
from shardgen.inputs.sources import FoundFile, location_of, same_source
from shardgen.stores.base import Entry
from shardgen.stores.location import Location

AT_ONCE = 65_536
SPREAD_SAMPLES = 1024
SCHEMA = pa.schema({"folder": pa.int32(), "name": pa.large_binary(), "size": pa.int64()})


class Folder(NamedTuple):
    input: int  # the number of the --input that reached it
    location: Location
    root: Location


class FoundMedia:
    """Takes files one by one. Their sources follow from those of `samples`, as a folder's files share a root."""

    def __init__(self) -> None:
        self.folders: list[Folder] = []
        self._numbers: dict[tuple[int, str, str], int] = {}
        self._batches, self._pending = list[pa.RecordBatch](), list[tuple[int, bytes, int]]()

    def add(self, input: int, file: FoundFile) -> None:
        folder, _, name = file.location.path.rpartition("/")
        if (number := self._numbers.setdefault((input, folder, file.root.path), len(self.folders))) == len(
            self.folders
        ):
            self.folders.append(Folder(input, file.location.parent, file.root))
        self._pending.append((number, os.fsencode(name), file.entry.size))
        if len(self._pending) == AT_ONCE:
            self._flush()

    def has(self, location: Location) -> bool:
        numbers = self._table["folder"].filter(pc.equal(self._table["name"], os.fsencode(location.name)))
        return any(self.folders[number].location == location.parent for number in numbers.to_pylist())

    @cached_property
    def samples(self) -> list[tuple[int, FoundFile]]:
        """Each with its input's number: a file of each folder, and others that are spread over all."""
        table = self._table
        firsts = np.unique(table["folder"].to_numpy(), return_index=True)[1]
        rows = table.take(np.union1d(firsts, np.arange(0, len(table), len(table) // SPREAD_SAMPLES + 1)))
        return [
            (folder.input, FoundFile(folder.location / name, Entry(name, False, row["size"]), folder.root))
            for row in rows.to_pylist()
            for folder, name in [(self.folders[row["folder"]], os.fsdecode(row["name"]))]
        ]

    def named(self, sources: Mapping[Location, str]) -> "MediaFiles":
        """`sources` has those of the samples."""
        starts = {file.location.parent: sources[file.location].rpartition("/") for _, file in self.samples}
        prefixes = ["".join(starts.get(folder.location, ())[:2]) for folder in self.folders]
        chunks = [
            pa.array(
                [prefixes[number] + escaped(os.fsdecode(name)) for number, name in _pairs(batch)], pa.large_string()
            )
            for batch in self._table.to_batches(AT_ONCE)
        ]
        return MediaFiles(pa.chunked_array(chunks, pa.large_string()).combine_chunks(), self._table["size"].to_numpy())

    @cached_property
    def _table(self) -> pa.Table:
        """In the order of the inputs, and then of the paths. A file that is reached twice counts once."""
        self._flush()
        table, self._batches = pa.Table.from_batches(self._batches, SCHEMA).combine_chunks(), []

        def keys(starts: Sequence[str]) -> pa.ChunkedArray:
            own = pa.array(map(os.fsencode, starts), pa.large_binary()).take(table["folder"])
            return pc.binary_join_element_wise(own, table["name"], pa.scalar(b"", pa.large_binary()))

        # Each path is compared from where it differs from the others, which keeps the keys short.
        paths = [f"{folder.location.path}/".replace("/", "\0") for folder in self.folders]
        shared = len(os.path.commonprefix(paths))  # noqa: RUF071
        table = table.take(
            pc.sort_indices(
                keys([f"{one.input:07}{path[shared:]}" for one, path in zip(self.folders, paths, strict=True)])
            )
        )
        # Two links to one picture are two rows, as each name expects its caption. So only folders are resolved.
        real: dict[Location, int] = {}
        same = keys([f"{real.setdefault(folder.location.resolved(), len(real))}/" for folder in self.folders])
        numbers = same.combine_chunks().dictionary_encode().indices.to_numpy()
        return table.take(np.sort(np.unique(numbers, return_index=True)[1]))

    def _flush(self) -> None:
        if self._pending:
            self._batches.append(pa.record_batch(list(map(list, zip(*self._pending, strict=True))), schema=SCHEMA))
            self._pending = []


class MediaFiles:
    """The same files by their sources, for comparing them with a job's media shards."""

    def __init__(self, sources: pa.Array, sizes: NDArray[Any]) -> None:
        self._sources, self._sizes = sources, sizes
        hashes = np.fromiter((hash(one) for chunk in _chunks(sources) for one in chunk), np.int64, len(sources))
        self._order = np.argsort(hashes)
        self._hashes, self._is_new = hashes[self._order], np.ones(len(sources), bool)
        for index in np.flatnonzero(self._hashes[1:] == self._hashes[:-1]):
            if len(pair := set(sources.take(self._order[index : index + 2]).to_pylist())) == 1:
                raise same_source(pair.pop())

    def __len__(self) -> int:
        return len(self._sources)

    @property
    def new_count(self) -> int:
        return int(self._is_new.sum())

    def take(self, sources: Collection[str]) -> dict[str, int]:
        """The sizes of those that were found, which then no longer count as new."""
        if not (len(self) and sources):
            return {}
        names, first = pa.array(sources, pa.large_string()), np.searchsorted(self._hashes, list(map(hash, sources)))
        # Two sources may have one hash, and are then neighbours.
        nearby = (self._order[np.minimum(first + step, len(self) - 1)] for step in (0, 1))
        found = np.concatenate([at[pc.equal(self._sources.take(at), names).to_numpy(False)] for at in nearby])
        self._is_new[found] = False
        return self.at(found)

    def new(self, size: int = AT_ONCE) -> Iterator[NDArray[Any]]:
        """The places of the files that have not been taken, so many at a time."""
        places = np.flatnonzero(self._is_new)
        return (places[start:stop] for start, stop in pairwise([*range(0, len(places), size), len(places)]))

    def at(self, places: NDArray[Any]) -> dict[str, int]:
        return dict(zip(self._sources.take(places).to_pylist(), self._sizes[places].tolist(), strict=True))

    def sample(self, count: int) -> list[str]:
        """Of the new ones."""
        return list(self.at((places := np.flatnonzero(self._is_new))[:: len(places) // count + 1]))


def pass_over_existing(media: MediaFiles, extension: str, roots: Mapping[str, str], near: Location) -> None:
    """Takes the new files that have a sidecar with that extension."""
    has_one = with_sidecar(extension)
    for places in media.new():
        media.take([name for name in media.at(places) if (file := location_of(name, roots, near)) and has_one(file)])


def _pairs(batch: pa.RecordBatch) -> Iterator[tuple[int, bytes]]:
    return zip(batch["folder"].to_pylist(), batch["name"].to_pylist(), strict=True)


def _chunks(values: pa.Array) -> Iterator[list[str]]:
    return (values.slice(start, AT_ONCE).to_pylist() for start in range(0, len(values), AT_ONCE))
