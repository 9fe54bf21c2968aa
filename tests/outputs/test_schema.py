import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.jobs import write_shard
from support.media import encoded, noise_clip, picture

OWN_COLUMNS = [
    *("id", "source", "row", "generated_text", "reasoning", "status", "finish_reason", "error"),
    *("prompt_tokens", "completion_tokens", "token_ids", "cause"),
]


def test_ids_keep_their_type_and_other_columns_cannot_collide(job, tmp_path):
    day = datetime.date(2020, 1, 2)
    columns = {"id": pa.array([7, 3], pa.int16()), "prompt": ["a", "b"], "status": ["x", None], "day": [day, day]}
    write_shard(tmp_path / "in/a.parquet", **columns, digest=[b"\0", b"\1"])
    table = job().table
    assert table.column_names == [*OWN_COLUMNS, "input_prompt", "input_status", "input_day", "input_digest"]
    assert table["id"].type == pa.int16() and table["id"].to_pylist() == [7, 3]
    assert table["input_status"].to_pylist() == ["x", None] and table["input_day"].to_pylist() == [day, day]
    assert table["token_ids"].null_count == 2


def test_files_that_differ_share_one_schema(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", id=[1], prompt=pa.array(["a"]).dictionary_encode(), n=[1], tag=[5])
    write_shard(tmp_path / "in/b.parquet", id=["007", None], prompt=pa.array(["b", "c"], pa.large_string()), n=[0.5, 1])
    write_shard(tmp_path / "in/c.parquet", prompt=["d"], tag=["five"], blank=[None])
    write_shard(tmp_path / "in/d.parquet", other=pa.array([], pa.int8()))
    outcome = job()
    assert len({pq.read_schema(path) for path in outcome.output.glob("*.parquet")}) == 1
    assert len(outcome.events.named("shard_end")) == 4
    assert outcome.column("id") == ["1", "007", "b.parquet:1", "c.parquet:0"]
    assert outcome.column("input_n") == [1, 0.5, 1, None] and outcome.column("input_tag") == ["5", None, None, "five"]


def test_the_schema_is_frozen_by_the_first_run(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", id=[1], prompt=["a"], old=[1], n=[1])
    schema = job().table.schema
    write_shard(tmp_path / "in/b.parquet", id=["2"], prompt=["b"], new=[1], n=["many"])
    outcome = job()
    assert outcome.table.schema == schema and outcome.column("id") == [1, 2]
    assert outcome.column("input_old") == outcome.column("input_n") == [1, None]
    assert [event["columns"] for event in outcome.events.named("columns_left_out")] == [["new"]]
    assert "its n, 'many', does not fit" in outcome.column("error")[1]


@pytest.mark.parametrize("ids", [{"id": ["x"]}, {"id": ["007"]}, {"id": [1.5]}, {}], ids=str)
def test_an_id_that_cannot_be_cast_is_refused_before_the_model_loads(job, tmp_path, ids):
    write_shard(tmp_path / "in/a.parquet", id=[1], prompt=["a"])
    job()
    write_shard(tmp_path / "in/b.parquet", **ids, prompt=["b"])
    outcome = job()
    assert outcome.code == 2 and "b.parquet" in outcome.end["error"] and "int64" in outcome.end["error"]
    assert not outcome.events.named("model_loaded") and outcome.column("id") == [1]


def test_media_bytes_are_left_out_and_paths_are_kept(job, tmp_path, smolvlm_folder):
    data, none = encoded(picture()), [None] * 3
    part = {"type": "image", "text": None, "bytes": data}
    write_shard(
        tmp_path / "in/a.parquet",
        image=[{"bytes": data, "path": "a.png"}, *none],
        images=[None, [{"bytes": data, "path": None}, {"bytes": data, "path": "b.png"}], None, None],
        video=[None, None, noise_clip(), None],
        messages=[*none, [{"role": "user", "content": [part, {"type": "text", "text": "hi"}]}]],
    )
    (tmp_path / "in/c.png").write_bytes(data)
    write_shard(tmp_path / "in/b.parquet", image=["c.png"])
    outcome = job(model=smolvlm_folder, prompt="look", prompt_column="messages")
    assert not outcome.events.named("row_failed") and "binary" not in str(outcome.table.schema)
    assert outcome.column("input_image") == ["a.png", *none, "c.png"]
    assert outcome.column("input_images") == [None, [None, "b.png"], *none]
    assert outcome.column("input_messages")[3][0]["content"][1] == {"type": "text", "text": "hi"}
    assert outcome.column("generated_text")[0] == outcome.column("generated_text")[4]


def test_column_flags(job, tmp_path, smolvlm_folder):
    columns = {"key": [5, 6], "ask": ["a", "b"], "jpg": [[encoded(picture())], None], "mp4": [None, noise_clip()]}
    write_shard(tmp_path / "in/a.parquet", **columns, id=["x", "y"], prompt=["", ""], image=["no", "no"])
    write_shard(tmp_path / "usual/a.parquet", prompt=columns["ask"], images=columns["jpg"], video=columns["mp4"])
    named = job(model=smolvlm_folder, id_column="key", prompt_column="ask", image_column="jpg", video_column="mp4")
    usual = job(model=smolvlm_folder, input=tmp_path / "usual", output=tmp_path / "other")
    assert named.column("id") == [5, 6] and named.column("input_id") == ["x", "y"]
    assert named.column("generated_text") == usual.column("generated_text") and not named.events.named("row_failed")


def test_the_image_path_may_be_the_id(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=["a.png"], prompt=["look"])
    picture().save(tmp_path / "in/a.png")
    plain, named = job(model=smolvlm_folder), job(model=smolvlm_folder, id_column="image", output=tmp_path / "named")
    assert named.column("id") == ["a.png"] and named.column("prompt_tokens") == plain.column("prompt_tokens")


def test_unusual_columns_are_carried(job, tmp_path):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), "f4"))
    uuid = pa.StructArray.from_arrays([pa.array([b"0" * 16], pa.uuid())], ["u"])
    write_shard(tmp_path / "in/a.parquet", prompt=["a"], tensor=tensor, uuid=uuid, mask=[{"bytes": b"x", "path": "m"}])
    outcome = job()
    assert outcome.column("input_tensor") == [[1] * 4] and outcome.column("input_uuid") == uuid.to_pylist()
    assert outcome.column("input_mask") == ["m"]


@pytest.mark.parametrize("other", [pa.array([2**64 - 1], pa.uint64()), pa.array([0.5])], ids=["unsigned", "float"])
def test_ids_that_no_number_type_holds_become_text(job, tmp_path, other):
    write_shard(tmp_path / "in/a.parquet", id=[-(2**62) - 1], prompt=["a"])
    write_shard(tmp_path / "in/b.parquet", id=other, prompt=["b"])
    assert job().column("id") == [str(-(2**62) - 1), str(other[0].as_py())]


def test_a_prompt_that_python_cannot_hold_is_invalid(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=pa.array([2**31 - 1], pa.date32()))
    assert job().column("status") == ["invalid"]
