"""A job's rows with their media and answers, as Parquet files that `datasets` loads."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardgen.errors import BadJobError, InvalidRowError, counted, escaped, row_guard
from shardgen.inputs.readers.base import MEDIA_COLUMNS, PROBLEM
from shardgen.media.opening import MediaPolicy, open_media
from shardgen.media.reach import UNTIDY_URL, Reach
from shardgen.outputs.joined import JoinedFile, picked
from shardgen.outputs.joining import join
from shardgen.stores.location import REQUESTS_AT_ONCE, Location, map_requests
from shardgen.tools.export.base import BY_STATUS, WRITTEN, ExportOptions, Outcomes
from shardgen.tools.export.dataset_folder import DatasetFolder
from shardgen.tools.export.features import FRAMES, DatasetSchema, Files, TooNarrowError, expected_counts
from shardgen.tools.export.hub_dataset import HubDataset
from shardgen.tools.published import PublishedResults
from shardgen.types.answer import FAILED
from shardgen.types.media import InputFolder, MediaRef

BATCH_BYTES = 16 << 20
MAX_FILE_BYTES = 1 << 30  # a Parquet page holds at most twice that
NO_MEDIA = "rows were left out, as their media is gone, too large, or not what the job read"


def export_dataset(published: PublishedResults, options: ExportOptions) -> Iterator[str]:
    folder: DatasetFolder | HubDataset
    if options.hub:
        folder = HubDataset(published, options)
    elif options.public:
        raise BadJobError("--public is for a dataset on the hub, as in -o hf:OWNER/NAME")
    elif options.to:
        folder = DatasetFolder(options.to, published, options.overwrite)
    else:
        raise BadJobError("--format parquet needs -o FOLDER or -o hf:OWNER/NAME, for the dataset's files")
    files = [join(published, saved, options.statuses, saved.file.entry.name) for saved in published.saved]
    if not (files := [file for file in files if file.rows]):
        raise BadJobError(f"the job has no {' or '.join(options.statuses)} rows; --status chooses which to take")
    counts = expected_counts(files)
    while True:
        schema, outcomes = DatasetSchema(files, counts), Outcomes()
        try:
            written = folder.write(schema.arrow, (one for file in files for one in _batches(file, schema, outcomes)))
            break
        except TooNarrowError as error:  # only reading every row shows how many pictures one may have
            counts = error.counts
    yield f"{counted(outcomes.counts[WRITTEN], 'row')} written, in {counted(written, 'file')}."
    yield from schema.remarks
    yield from folder.release(not outcomes.undone) if isinstance(folder, HubDataset) and written else ()
    if left_out := published.rows - sum(file.rows for file in files):
        yield f"{left_out:,} {BY_STATUS}."
    if outcomes.undone:
        yield f"{outcomes.counts[NO_MEDIA]:,} {NO_MEDIA}. One is {outcomes.examples[NO_MEDIA]}"
    outcomes.require_done()


def _batches(file: JoinedFile, schema: DatasetSchema, outcomes: Outcomes) -> Iterator[pa.RecordBatch]:
    stores, near = file.location.stores, file.chain[-1].original.location
    reach = Reach.of(InputFolder(str(near.parent), file.roots), stores, list(map(stores.at, file.media_roots)))
    for _, batch in file.batches():
        rows = batch.select(["id", "status", PROBLEM, *MEDIA_COLUMNS.values()])
        kept, media, size = list[int](), list[Files](), 0
        for index, found in enumerate(_embedded(rows, reach, near)):
            if isinstance(found, str):
                outcomes.add(NO_MEDIA, found)
            else:
                kept.append(index)
                media.append(found)
                size += sum(len(one["bytes"] or b"") for own in found.values() for one in own if one)
            if kept and (size >= BATCH_BYTES or index == len(batch) - 1):
                yield schema.batch(picked(batch, np.array(kept)), media)
                outcomes.add(WRITTEN, "", len(kept))
                kept, media, size = [], [], 0


def _embedded(rows: pa.RecordBatch, reach: Reach, near: Location) -> Iterator[Files | str]:
    """Each row's media with its bytes, or why the row cannot have it."""
    # Clips are read one at a time, as each may be large.
    step = REQUESTS_AT_ONCE if near.origin and not len(rows[MEDIA_COLUMNS["video"]].flatten()) else 1
    values = rows.to_pylist()
    for start in range(0, len(values), step):
        yield from map_requests(lambda row: _files_of(row, reach), values[start : start + step], near)


def _files_of(row: Mapping[str, Any], reach: Reach) -> Files | str:
    clips = row[MEDIA_COLUMNS["video"]]
    values = {
        **{kind: row[name] for kind, name in MEDIA_COLUMNS.items()},
        "video": [clip for clip in clips if not clip["url"]],
        FRAMES: [frame for clip in clips for frame in clip["url"] or ()],
    }
    # A row that got no answer may never have had its media, and is exported without.
    needs_media = row["status"] not in (*FAILED, "skipped")
    if row[PROBLEM] and needs_media:
        return f"{row['id']}: {row[PROBLEM]}"
    try:
        return {kind: _read_all(kind, own, reach, needs_media) for kind, own in values.items()}
    except InvalidRowError as error:
        return f"{row['id']}: {error}"


def _read_all(
    kind: str, values: Sequence[Mapping[str, Any]], reach: Reach, needs_media: bool
) -> list[dict[str, Any] | None]:
    files: list[dict[str, Any] | None] = []
    for value in values:
        try:
            files.append(_read("image" if kind == FRAMES else kind, value["bytes"], value["path"], reach))
        except InvalidRowError:
            if needs_media:
                raise
            files.append(None)
    return files


def _read(modality: str, data: bytes | None, path: str | None, reach: Reach) -> dict[str, Any]:
    if data or not path or UNTIDY_URL.fullmatch(path):
        return {"bytes": data, "path": path}
    with (
        row_guard("bad_value", "its path is malformed"),
        open_media(MediaRef(modality, None, path), MediaPolicy(reach), MAX_FILE_BYTES) as stream,
    ):
        return {"bytes": stream.read(), "path": escaped(posixpath.basename(path))}
