import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardgen.errors import BadJobError
from shardgen.inputs.files import ReadOptions, RowReader, inspect_file
from shardgen.inputs.readers import jsonl
from shardgen.inputs.readers.base import PROBLEM, ScanOptions
from shardgen.stores.location import Stores

ROWS = [{"id": "007", "prompt": 'Café, "to go"\n€5'}, {"id": "1e3", "prompt": "NA"}]
CSV = 'id,prompt\n007,"Café, ""to go""\n€5"\n1e3,NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def opened(path, content, encoding=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    location = Stores().at(str(path))
    return inspect_file(
        location, location.stat(), path.name, ReadOptions(ScanOptions(["id", "prompt", "messages"], encoding))
    )


def read(path, content, encoding=None):
    file = opened(path, content, encoding)
    rows = [row for _, batch in RowReader().read(file, 0, file.rows) for row in batch.to_pylist()]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, name, text, encoding, ending):
    content = f"\n{text}\n \n".replace("\n", ending).encode(encoding)
    assert read(tmp_path / name, content) == read(tmp_path / f"{name}.gz", gzip.compress(content)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace("id,", "id;").replace("7,", "7;").replace("3,", "3;"),
        "sep=|\n" + CSV.replace("id,", "id|").replace("7,", "7|").replace("3,", "3|"),
        "Export of 3 May, final\n\n" + CSV,
        '"Big" export,\n,\n' + CSV + ",\n",
        CSV.replace("id,prompt", " ID , Prompt ,,"),
        CSV.replace("1e3", "id,prompt\n1e3"),
        CSV.replace("id,", "id, ").replace("7,", "7, ").replace("3,", "3, "),
        CSV.rstrip() + "\x1a",
    ],
)
def test_spreadsheets_habits(tmp_path, text):
    assert read(tmp_path / "a.csv", text) == ROWS


def test_quotes_in_a_tsv_and_commas_in_a_lone_column_are_text(tmp_path):
    assert read(tmp_path / "a.tsv", 'id\tprompt\n1\t"Hi" he said, "go\n') == [
        {"id": "1", "prompt": '"Hi" he said, "go'}
    ]
    assert read(tmp_path / "a.csv", "prompt\nred, green\nprompt\n") == [{"prompt": "red, green"}, {"prompt": "prompt"}]


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.csv", "prompt,role,kind\nhello,user,text\nWelcome,id,messages\nbye,user,text\n", 3),
        ("a.csv", "title,type\nSunset,Prompt\nDawn,Other\n", 2),
        ("a.tsv", 'id\tprompt\n1\t"Unfinished\n2\tsecond\n3\tA TV of 55"\n', 3),
        ("a.csv", "\n", 0),
    ],
)
def test_no_row_is_taken_for_a_header_or_for_part_of_another(tmp_path, name, text, count):
    assert len(read(tmp_path / name, text)) == count


@settings(max_examples=60)
@given(st.lists(st.text('ab,;\t|"\n é', min_size=1).filter(str.strip), max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    assert [row["prompt"] for row in read(tmp_path_factory.getbasetemp() / "any.csv", buffer.getvalue())] == texts


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "id,prompt\n1,a,b\n2,ok\n", "line 2 has 3 cells for 2 columns"),
        ("a.csv", b"\xef\xbb\xbfid,prompt\n1,caf\xe9\n2,ok\n", "prompt is not valid UTF-8"),
        ("a.jsonl", '\n{"prompt": "cut\n{"prompt": "ok"}', "line 2 is not JSON"),
        ("a.jsonl", '7\n{"prompt": "ok"}', "line 1 is not a JSON object"),
        ("a.jsonl", '{"prompt": "\\ud83d"}\n{"prompt": "ok"}', "prompt is not valid UTF-8"),
        ("a.jsonl", '{"prompt": ["a"]}\n{"prompt": "ok"}', "must be text, not list"),
        (
            "a.jsonl",
            '{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}\n{"prompt": "ok"}',
            "generates no text",
        ),
    ],
)
def test_a_bad_line_costs_only_its_own_row(tmp_path, name, content, problem):
    bad, good = read(tmp_path / name, content)
    assert problem in bad[PROBLEM] and PROBLEM not in good and good["prompt"] == "ok"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2 has a quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns called prompt"),
        ("a.tsv", "cat.jpg\ta cat\ncup.jpg\ta cup\n", "no header"),
        ("a.csv", CSV.encode("utf-16")[:-1], "cut off"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.csv", "<!DOCTYPE html>", "HTML"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-20], "a.csv.gz"),
        ("a.json", json.dumps(ROWS)[:-9], "cut off"),
        ("a.json", json.dumps({"rows": ROWS}, indent=1), "an object a line"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(BadJobError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2**62], [1, 2**62]),
        ([7, "007"], ["7", "007"]),
        ([0.5, 2**53 + 1], ["0.5", str(2**53 + 1)]),
        ([2**64], [str(2**64)]),
    ],
)
def test_json_ids_lose_nothing(tmp_path, ids, expected):
    assert [
        row["id"] for row in read(tmp_path / "a.jsonl", "\n".join(json.dumps({"id": id}) for id in ids))
    ] == expected


def test_ranges_of_a_text_file(tmp_path):
    file, reader = opened(tmp_path / "a.csv", "id\n" + "\n".join(map(str, range(2000)))), RowReader()
    for start, stop in [(3, 5), (9, 300), (1500, 1501), (1999, 2000), (0, 1)]:
        assert [int(n) for _, rows in reader.read(file, start, stop) for n in rows["id"].to_pylist()] == [
            *range(start, stop)
        ]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Napiš báseň o řece"),
        ("cp1250", "Opisz zdjęcie w języku polskim"),
        ("cp1252", "Décris la scène à l'été"),
        ("cp1252", "¿Qué es el niño?"),
        ("cp1251", "Опиши эту картинку"),
        ("cp932", "この画像を説明してください"),
    ],
)
def test_code_pages_are_told_apart_however_late_their_letters_come(tmp_path, encoding, text):
    content = "prompt\n" + "Describe the cat\n" * 20_000 + f"{text}\n"
    assert read(tmp_path / "a.csv", content.encode(encoding))[-1] == {"prompt": text}


def test_a_named_encoding_wins_except_over_a_byte_order_mark(tmp_path):
    for encoding in ("cp850", "utf-8-sig", "utf-16"):
        assert read(tmp_path / "a.csv", "prompt\nGröße\n".encode(encoding), "cp850") == [{"prompt": "Größe"}]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_in_pieces(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(jsonl, "PIECE_CHARACTERS", 7)
    text = json.dumps(ROWS * 3, indent=indent)
    assert read(tmp_path / "a.json", text) == read(tmp_path / "a.json.xz", lzma.compress(text.encode())) == ROWS * 3


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("id,prompt,topic\n1,a,x\n2,half a\nprompt,y\n3,c,z\n", ["1", "3"]),
        ("id,prompt\n1,a\n2,half a\nprompt\n3,c\n", ["1", "3"]),
        ("prompt,id\na,1\nhalf a\nprompt,2\nc,3\n", ["1", "3"]),
        ("id,prompt\n1,a\n2\n3,c\n", ["1", "3"]),
    ],
)
def test_no_half_of_a_row_that_a_line_break_has_cut_is_a_request(tmp_path, text, whole):
    assert [row["id"] for row in read(tmp_path / "a.csv", text) if PROBLEM not in row] == whole
