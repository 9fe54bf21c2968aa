import errno
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardgen.errors import BadJobError
from shardgen.storage.shards import read_batches


@pytest.mark.parametrize(("start", "stop"), [(0, 1000), (0, 1), (299, 301), (300, 600), (999, 1000), (5, 5)])
def test_a_range_of_rows_across_row_groups(tmp_path, start, stop):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet", row_group_size=300)
    batches = list(read_batches(tmp_path / "a.parquet", start, stop))
    assert [n for _, batch in batches for n in batch["n"].to_pylist()] == list(range(start, stop))
    assert all(batch["n"][0].as_py() == first for first, batch in batches)


def test_a_large_row_group_is_not_read_whole(tmp_path):
    table = pa.table({"image": [os.urandom(1 << 20) for _ in range(256)]})
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=1, compression="none")
    del table
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in read_batches(tmp_path / "a.parquet", 0, 256))
    assert peak - before < 80 << 20


@pytest.mark.parametrize(("number", "raised"), [(errno.ESTALE, OSError), (errno.EACCES, BadJobError)])
def test_a_failing_mount_is_not_blamed_on_the_file(tmp_path, monkeypatch, number, raised):
    def fail(*_, **__):
        raise OSError(number, "injected")

    monkeypatch.setattr(pq, "ParquetFile", fail)
    with pytest.raises(raised):
        list(read_batches(tmp_path / "a.parquet", 0, 1))
