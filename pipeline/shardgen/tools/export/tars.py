"""Writing a job's input tars again, with each answer as a member of its sample."""

import copy
import hashlib
import io
import json
import tarfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from shardgen.errors import BadJobError, JobError, counted, escaped
from shardgen.inputs.hashing import RowHash
from shardgen.inputs.readers.base import CONTENT, python_values
from shardgen.inputs.readers.compression import codec_of, compressing
from shardgen.inputs.readers.parquet import read_batches
from shardgen.inputs.readers.tar import DamagedTarError, TarSample, read_samples
from shardgen.inputs.sources import locations_of
from shardgen.migration import BEFORE_CAUSES
from shardgen.outputs.results import SavedFile
from shardgen.stores.location import Location
from shardgen.tools.export.base import BY_STATUS, PARTIAL, UNCHANGED, WRITTEN, ExportOptions, Outcomes
from shardgen.tools.export.text import NO_TEXT, ExportText
from shardgen.tools.published import PublishedResults

TARS_AT_ONCE = 4
# Says what each tar was made from. Hidden, as img2dataset takes every .json beside its tars for one of its own.
RECORDS_FOLDER = ".shardgen"
KEPT = "tars exist with other content, and were kept; --overwrite replaces them"


def export_tars(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    if not options.to:
        raise BadJobError("--format webdataset needs -o FOLDER, for the new tars")
    export = TarExport(published, options.to, options)
    export.run()
    yield from export.outcomes.lines("tar")
    if export.failures:
        raise BadJobError(f"{counted(len(export.failures), 'tar')} could not be written: {min(export.failures)}")
    export.outcomes.require_done()


class TarExport:
    def __init__(self, published: PublishedResults, folder: Location, options: ExportOptions) -> None:
        self._published, self._folder, self._text = published, folder, ExportText(published, options)
        self._statuses, self._overwrite = sorted(options.statuses), options.overwrite
        self._tars = [
            saved for saved in published.saved if not published.manifest.files[saved.metadata.source].is_counted
        ]
        self.outcomes, self.failures, self._is_stopped = Outcomes(), list[str](), False
        if all(file.is_counted for file in published.manifest.files.values()):
            raise BadJobError("this job's input has no tars, so there are none to write again")
        real = folder.resolved()
        for root in (*map(folder.stores.at, published.manifest.roots), published.output.location):
            if real == root.resolved() or (real.below(root.resolved()) and self._is_searched(root)):
                raise BadJobError(f"{folder} lies in {root}, where the job reads or writes; choose another -o")

    def run(self) -> None:
        """A tar that cannot be written costs no other."""
        with ThreadPoolExecutor(TARS_AT_ONCE, "export") as pool:
            try:
                list(pool.map(self._export, self._tars))
            finally:
                self._is_stopped = True

    def _is_searched(self, root: Location) -> bool:
        """Whether a later run or audit would find what is written below it."""
        return root == self._published.output.location or str(root) in self._published.manifest.inputs

    def _export(self, saved: SavedFile) -> None:
        metadata = saved.metadata
        name = "/".join(part for part in metadata.source.split("/") if part not in ("", ".", ".."))
        target, record = self._folder / name, self._folder / RECORDS_FOLDER / f"{name}.json"
        options = _digest([metadata.fingerprint, self._text.options, self._statuses])
        made_from = _digest([asdict(metadata), self._text.options, self._statuses])
        is_partial = metadata.rows != metadata.input_rows
        try:
            old, known = target.stat(), {}
            with suppress(FileNotFoundError, ValueError):
                known = json.loads(record.read())
            if old and known and old.stamp != known.get("stamp"):
                # An earlier release wrote its record first, and named the file that was yet to be replaced.
                known["is_partial"] |= known.get("replaces") == old.stamp or _is_cut(target, old.size)
            is_ours = old and known and known.get("size", old.size) == old.size
            if is_ours and known.get("made_from") == made_from and not known["is_partial"]:
                return self.outcomes.add(UNCHANGED, name)
            # The same export of the same job brings its own tar up to date, as after a trial or a retry.
            if old and not (
                self._overwrite or known.get("is_partial") or (is_ours and known.get("options") == options)
            ):
                return self.outcomes.add(KEPT, name)
            source, size = self._input_of(metadata.source)
            if target.resolved() == source.resolved():
                raise BadJobError(f"{target} is the input itself")
            _write(record, {"is_partial": True})  # until the tar is known to be there
            left_out = Outcomes()
            target.put(_Restartable(lambda: self._bytes(saved, source, size, left_out)), None)
            new = target.stat()
            facts = {"made_from": made_from, "options": options, "size": new and new.size, "stamp": new and new.stamp}
            # With samples missing, it is written again each time, and so each time says what is missing.
            _write(record, facts | {"is_partial": is_partial or bool(left_out.undone)})
        except BadJobError as error:
            return self.failures.append(str(error))
        except OSError as error:
            raise JobError(f"cannot write {target}: {error.strerror or error}") from error
        self.outcomes.add(WRITTEN, name)
        if is_partial:
            self.outcomes.add(PARTIAL, name)
        for outcome, count in left_out.counts.items():
            self.outcomes.add(outcome, left_out.examples[outcome], count)
        return None

    def _input_of(self, source: str) -> tuple[Location, int]:
        manifest = self._published.manifest
        for location in locations_of(source, manifest.roots, self._folder):
            if entry := location.stat():
                if f"tar:{entry.size}" != manifest.files[source].signature:
                    raise _changed(location)
                return location, entry.size
        raise BadJobError(f"input {source} is no longer where the job read it")

    def _bytes(self, saved: SavedFile, source: Location, size: int, left_out: Outcomes) -> Generator[bytes, None, None]:
        """The new tar, compressed as the old one is."""
        left_out.counts.clear()
        stream = compressing(sink := _Sink(), codec_of(source.name))
        with tarfile.open(fileobj=stream, mode="w|", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
            for sample, text in self._captioned(saved, source, size, left_out):
                for header, data in _members(sample, self._text.extension, text):
                    tar.addfile(header, io.BytesIO(data))
                yield sink.take()
        stream.close()
        yield sink.take()

    def _captioned(
        self, saved: SavedFile, source: Location, size: int, left_out: Outcomes
    ) -> Iterator[tuple[TarSample, str | None]]:
        """The samples to write. One that --skip-existing left out of the job has no text, and is copied."""
        settings, names = self._published.job.settings, list(dict.fromkeys(["id", *self._text.needed]))
        rows = (
            dict(zip(names, values, strict=True))
            for _, batch in read_batches(*saved.file, names)
            for values in zip(*(python_values(batch[name]) for name in names), strict=True)
        )
        is_partial, row_hash = saved.metadata.rows != saved.metadata.input_rows, RowHash()
        with suppress(DamagedTarError) if is_partial else nullcontext():
            for sample in read_samples(source, size, rules=self._published.job.rules):
                if self._is_stopped:
                    raise JobError("the export was stopped")
                if sample.has_text(settings.get("skip_existing") or ""):
                    yield sample, None
                    continue
                if (row := next(rows, None)) is None and is_partial:
                    break
                if row is None or (not settings["id_column"] and row["id"] != escaped(sample.key)):
                    raise _changed(source)
                row_hash.add(pa.record_batch({CONTENT: pa.array([sample.digest.digest()], pa.binary())}))
                if not self._text.is_wanted(row):
                    left_out.add(BY_STATUS, f"{row['id']} in {source.name}")
                elif (text := self._text.of(row)) is None or any(member.data is None for member in sample.members):
                    left_out.add(NO_TEXT, f"{row['id']} in {source.name}")
                else:
                    yield sample, text
        if not row_hash.matches(saved.metadata.input_digest):  # before the new tar is published
            raise _changed(source)


def _members(sample: TarSample, extension: str, text: str | None) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    for member in sample.members:
        if text is None or member.field != extension.lower():
            header = copy.copy(member.header)
            header.type, header.size = tarfile.REGTYPE, len(member.data or b"")
            header.pax_headers = {key: value for key, value in header.pax_headers.items() if "sparse" not in key}
            yield header, member.data or b""
    if text is not None:
        header, like = tarfile.TarInfo(f"{sample.key}.{extension}"), sample.members[0].header
        header.size, header.mode, header.mtime = len(data := text.encode()), like.mode, int(like.mtime)
        yield header, data


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _write(record: Location, content: dict[str, Any]) -> None:
    record.put(io.BytesIO(json.dumps(content).encode()), None)


def _is_cut(tar: Location, size: int) -> bool:
    try:
        for _ in read_samples(tar, size, lambda field: False, rules=BEFORE_CAUSES):
            pass
    except DamagedTarError:
        return True
    return False


def _changed(location: Location) -> BadJobError:
    return BadJobError(f"input {location} has changed since its results were written; run the job again first")


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


class _Restartable(io.BytesIO):
    """Bytes that are made as they are read. A store that tries again seeks to the start, and they are made again."""

    def __init__(self, make: Callable[[], Iterator[bytes]]) -> None:
        self._make, self._pieces = make, make()

    def seek(self, *_: int) -> int:
        self._pieces = self._make()
        return 0

    def read(self, size: int | None = -1) -> bytes:
        return next(filter(None, self._pieces), b"")
