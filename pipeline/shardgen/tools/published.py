"""The results of a job as `export` and `report` read them."""

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.discovery import input_roots
from shardgen.inputs.files import parse_schema
from shardgen.inputs.readers.parquet import read_batches
from shardgen.media.reach import Reach
from shardgen.outputs.folder import OutputFolder
from shardgen.outputs.state import OutputState
from shardgen.outputs.verification_cache import VerificationCache


class PublishedResults:
    """The results that an output folder has at this moment, in the job's order."""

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

    @cached_property
    def columns(self) -> Columns:
        roots = input_roots(self.manifest.inputs, self.manifest.roots, self.output.location.stores)
        return replace(Columns.of(self.job.settings, self.job.rules), roots=roots)

    def reach(self, folder: str | os.PathLike[str]) -> Reach:
        """What the job's runs allowed a row."""
        stores = self.output.location.stores
        return Reach.of(folder, stores, list(map(stores.at, self.manifest.media_roots)))

    def batches(self, statuses: Collection[str]) -> Iterator[pa.RecordBatch]:
        for saved in self.saved:
            for _, batch in read_batches(*saved.file):
                # Slices, as `filter` does not take every type.
                wanted = pc.is_in(batch["status"], pa.array(statuses)).to_pylist()
                yield from [batch] if all(wanted) else (batch.slice(n, 1) for n, is_in in enumerate(wanted) if is_in)
