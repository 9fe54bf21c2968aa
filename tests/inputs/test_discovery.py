import pytest

from shardgen import JobSpec
from shardgen.errors import BadJobError
from shardgen.inputs.columns import Columns
from shardgen.inputs.discovery import find_files
from shardgen.inputs.sources import name_sources
from shardgen.stores.location import Stores

FILES = [
    "in/a.parquet",
    "in/day=1/a.parquet",
    "in/day=2/a.PARQUET",
    "in/photo.jpg",
    "in/_SUCCESS",
    "in/.a.parquet",
    "in/_temporary/a.parquet",
    "in/out/result.parquet",
    "x/data/a.parquet",
    "y/data/a.parquet",
    "odd [1]/a b.bin",
]
ALL = ["a.parquet", "day=1/a.parquet", "day=2/a.PARQUET"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "in/day=1/loop").symlink_to(tmp_path / "in/day=1")


def listing(inputs, output="in/out", **settings):
    columns = Columns.of(dict(JobSpec(input="-", output="-", model="-", **settings)))
    return find_files(inputs, Stores().at(output), columns, columns.read_options(None))


def sources(tmp_path, inputs, known=None, output="in/out"):
    return name_sources(listing(inputs, output).files, known or {}, lambda *_: False)[0]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["in"], ALL),
        (["in/*"], ALL),
        (["in/**"], ALL),
        (["in/**/a.parquet"], ALL[:2]),
        (["in/day=[2-9]"], ALL[2:]),
        (["in", "in/a.parquet", "./in/"], ALL),
        (["in/day=1/a.parquet"], ["a.parquet"]),
        (["in/*/*.parquet"], ["day=1/a.parquet"]),
        (["odd [1]/a b.bin"], ["a b.bin"]),
        (["y/data", "x/data"], ["y/data/a.parquet", "x/data/a.parquet"]),
        (["in/day=1", "x/data"], ["day=1/a.parquet", "data/a.parquet"]),
    ],
)
def test_sources(tmp_path, inputs, expected):
    assert sources(tmp_path, inputs) == expected


def test_a_file_url(tmp_path):
    assert sources(tmp_path, [(tmp_path / "odd [1]/a b.bin").as_uri()]) == ["a b.bin"]


def test_parts_with_no_suffix_are_known_by_their_content(tmp_path):
    (tmp_path / "x/data/part-0").write_bytes(b"PAR1")
    (tmp_path / "x/data/README").write_bytes(b"text")
    assert sources(tmp_path, ["x/data"]) == sources(tmp_path, ["x/data/*"]) == ["a.parquet", "part-0"]


def test_a_name_that_is_not_utf_8(tmp_path):
    (tmp_path / "x/caf\udce9.parquet").write_text("x")
    assert "caf\\xe9.parquet" in sources(tmp_path, ["x"])


def test_a_second_root_renames_nothing(tmp_path):
    known = {str(tmp_path / "x/data"): ""}
    assert sources(tmp_path, ["x/data", "y/data"], known) == ["a.parquet", "y/data/a.parquet"]


@pytest.mark.parametrize(
    ("location", "output", "message"),
    [
        ("gone", "out", "does not exist"),
        ("in/*.csv", "out", "no Parquet, .* files"),
        ("odd [1]", "out", "no Parquet, .* files"),
        ("in", "in", "lies in the output folder"),
        ("s3://key:secret@bucket/a", "out", "^a s3:// location holds a password"),
    ],
)
def test_refusals(tmp_path, location, output, message):
    with pytest.raises(BadJobError, match=message):
        sources(tmp_path, [location], output=output)
