"""The results of a job as `export` and `report` read them."""

import os
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from shardgen.inputs.readers.parquet import read_batches
from shardgen.media.reach import Reach
from shardgen.outputs.job_results import JobResults


class PublishedResults(JobResults):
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
