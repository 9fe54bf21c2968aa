import errno
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardgen.errors import BadJobError
from shardgen.inputs.files import ReadOptions, RowReader, inspect_file
from shardgen.inputs.readers import parquet
from shardgen.inputs.readers.base import ScanOptions
from shardgen.stores.location import Stores


def input_file(path):
    place = Stores().at(str(path))
    return inspect_file(place, place.stat(), path.name, ReadOptions(ScanOptions()))


@pytest.mark.parametrize(
    "ranges", [[(0, 1000)], [(0, 1), (1, 299), (299, 301), (301, 1000)], [(300, 600), (5, 5), (999, 1000), (7, 9)]]
)
def test_ranges_of_rows_across_row_groups(tmp_path, ranges):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet", row_group_size=300)
    reader, file = RowReader(), input_file(tmp_path / "a.parquet")
    for start, stop in ranges:
        batches = list(reader.read(file, start, stop))
        assert [n for _, batch in batches for n in batch["n"].to_pylist()] == list(range(start, stop))
        assert all(batch["n"][0].as_py() == first for first, batch in batches)


def test_the_shards_of_one_row_group_read_it_once(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet")
    reader, file, opened, real = RowReader(), input_file(tmp_path / "a.parquet"), [], parquet.opened
    monkeypatch.setattr(parquet, "opened", lambda *arguments: opened.append(1) or real(*arguments))
    assert sum(len(batch) for n in range(10) for _, batch in reader.read(file, 100 * n, 100 * n + 100)) == 1000
    assert len(opened) == 1


def test_a_large_row_group_is_not_read_whole(tmp_path):
    table = pa.table({"image": [os.urandom(1 << 20) for _ in range(256)]})
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=1, compression="none")
    del table
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in RowReader().read(input_file(tmp_path / "a.parquet"), 0, 256))
    assert peak - before < 80 << 20


@pytest.mark.parametrize(("number", "raised"), [(errno.ESTALE, OSError), (errno.EACCES, BadJobError)])
def test_a_failing_mount_is_not_blamed_on_the_file(tmp_path, monkeypatch, number, raised):
    def fail(*_, **__):
        raise OSError(number, "injected")

    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    monkeypatch.setattr(pq, "ParquetFile", fail)
    with pytest.raises(raised):
        input_file(tmp_path / "a.parquet")
