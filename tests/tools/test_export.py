import csv
import json
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
from click.testing import CliRunner

from shardgen.cli.main import main
from support.jobs import prompts, write_shard
from support.media import picture

FORMULAS = ["=1+1", "+1+1", "-1-cmd", "@SUM(A1)", " \n=1", "\t1", "\uff1d1"]


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)


def test_jsonl_and_csv(job, tmp_path):
    others = {
        "n": ["-7"] * 7,
        "when": [datetime(2020, 1, 2)] * 7,
        "price": [Decimal("1.50")] * 7,
        "x": [float("nan"), *[-1.5] * 6],
    }
    write_shard(tmp_path / "in/a.parquet", id=FORMULAS, prompt=["é\u2028", *prompts(5), ""], **others)
    outcome = job(shard_rows=3)
    rows = [json.loads(line) for line in export(outcome.output).stdout.splitlines()]
    for name in ("id", "generated_text", "input_prompt"):
        assert [row[name] for row in rows] == outcome.column(name)
    assert (rows[0]["input_x"], rows[0]["input_price"], rows[0]["input_when"][:10]) == (None, "1.50", "2020-01-02")
    assert json.loads(export(outcome.output, "--status", "invalid").stdout)["row"] == 6

    assert export(outcome.output, "-o", tmp_path / "a.csv").exit_code == 0
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["id"] for row in cells] == [f"'{text}" for text in FORMULAS] and (
        cells[1]["input_x"],
        cells[1]["input_n"],
    ) == ("-1.5", "-7")
    for target in (tmp_path / "a.csv", outcome.output / "a.csv", tmp_path / "a.xlsx"):
        assert export(outcome.output, "-o", target).exit_code == 2
    assert export(outcome.output, "-o", tmp_path / "a.csv", "--overwrite").exit_code == 0
    assert export(outcome.output, "--format", "txt").exit_code == export(tmp_path).exit_code == 2


def test_captions_go_beside_the_pictures_and_replace_nothing_unasked(job, tmp_path, smolvlm_folder):
    folder = tmp_path / "in"
    (folder / "sub").mkdir(parents=True)
    for number, name in enumerate(["a.jpg", "a.png", "b.png", "sub/c.d.png"]):
        picture(number).save(folder / name)
    (folder / "b.txt").write_text("mine")
    outcome = job(model=smolvlm_folder, prompt="hi")
    texts, arguments = (
        outcome.column("generated_text"),
        ["--format", "txt", "--keep-lines", "--status", "ok", "--status", "truncated"],
    )
    told = export(outcome.output, *arguments).stderr
    assert [(folder / name).read_bytes().decode() for name in ("a.txt", "b.txt", "sub/c.d.txt")] == [
        texts[0],
        "mine",
        texts[3],
    ]
    assert "2 .txt files written" in told and "1 exist with other text" in told and "same .txt" in told
    export(outcome.output, *arguments, "--overwrite")
    assert (folder / "b.txt").read_bytes().decode() == texts[2]


def test_results_open_as_they_are_in_other_tools(job, tmp_path):
    import datasets
    import duckdb
    import pandas
    import polars

    write_shard(tmp_path / "in/a.parquet", prompt=prompts(3), tag=pa.array(["x"] * 3, pa.string_view()))
    write_shard(tmp_path / "in/b.parquet", prompt=prompts(3), more=[[1], None, []])
    outcome = job(token_ids=True, shard_rows=2)
    folder, expected = str(outcome.output), outcome.column("generated_text")
    loaded = datasets.load_dataset("parquet", data_files=f"{folder}/*.parquet", cache_dir=tmp_path / "cache")
    assert list(loaded["train"]["generated_text"]) == list(pandas.read_parquet(folder)["generated_text"]) == expected
    assert list(polars.read_parquet(f"{folder}/*.parquet")["generated_text"]) == expected
    assert [text for (text,) in duckdb.sql(f"select generated_text from '{folder}/*.parquet'").fetchall()] == expected
