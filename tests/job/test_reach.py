"""A row stays in its place, and costs only itself."""

import gzip
import json
import resource
import subprocess
import tarfile
import zlib
from functools import partial

import pytest
from PIL import Image

from shardgen import Generator, Request
from support.jobs import COMMAND, put, read_folder, shardgen, write_shard
from support.media import encoded, picture

PICTURE = encoded(picture())


@pytest.fixture
def caption(job, smolvlm_folder, tmp_path):
    put(
        tmp_path, {"private/a.png": PICTURE, "shelf/albums/b.png": PICTURE, "shelf/c.png": PICTURE, "in/d.png": PICTURE}
    )
    (tmp_path / "in/linked").symlink_to(tmp_path / "shelf/albums")
    return partial(
        job, model=smolvlm_folder, prompt="a", max_new_tokens=1, processor_option={"do_image_splitting": False}
    )


@pytest.mark.parametrize(
    ("path", "root"),
    [
        ("../private/a.png", "{tmp}/private"),
        ("{tmp}/private/a.png", "{tmp}/private"),
        ("file://{tmp}/private/a.png", "{tmp}/private"),
        ("linked/../c.png", "{tmp}/shelf"),
    ],
)
def test_a_table_that_points_elsewhere_is_refused_with_the_root_to_add(caption, tmp_path, path, root):
    path, root = (text.format(tmp=tmp_path) for text in (path, root))
    write_shard(tmp_path / "in/a.parquet", image=["d.png", "linked/b.png", path])
    refused = caption()
    assert refused.code == 2 and refused.end["error"].endswith(f"add --media-root {root}")
    assert not refused.events.named("model_loaded") and caption(media_root=root).column("cause") == ["token_limit"] * 3
    shardgen("report", tmp_path / "out", "-o", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("data:image/webp") == 3


def test_a_later_row_that_does_so_is_invalid_and_a_python_caller_may(caption, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=["d.png"] * 300 + ["../private/a.png", "memory://other/a.png"])
    assert caption().column("cause")[-3:] == ["token_limit", "media_not_allowed", "media_not_allowed"]
    request = Request("a", image="../private/a.png", folder=tmp_path / "in")
    assert Generator(smolvlm_folder, max_new_tokens=1).generate([request])[0].status == "truncated"


def test_a_root_inside_the_input_narrows_it(caption, tmp_path):
    put(tmp_path / "in", {"sub/e.png": PICTURE})
    write_shard(tmp_path / "in/a.parquet", image=["sub/e.png", "d.png"])
    assert caption(media_root=tmp_path / "in/sub").column("cause") == ["token_limit", "media_not_allowed"]


def test_an_export_writes_only_beside_a_file_that_was_read(caption, tmp_path):
    paths = [str(tmp_path / "private/a.png"), "../private/a.png", "d.png"]
    write_shard(tmp_path / "in/a.parquet", image=[{"bytes": PICTURE, "path": path} for path in paths])
    outcome = caption(input=tmp_path / "in/a.parquet")
    assert shardgen("export", outcome.output, "--format", "txt", "--status", "truncated").exit_code == 4
    assert not list(tmp_path.glob("*/*.txt"))


def huge_sidecar(folder):
    put(folder, {"a.png": PICTURE, "a.txt": "hint", "b.png": PICTURE})
    with (folder / "b.txt").open("wb") as file:
        file.truncate(8 << 30)
    return ["--prompt-template", "{txt}"]


def huge_text_in_a_tar(folder):
    def member(name, size):
        header = tarfile.TarInfo(name)
        header.size = size
        return header.tobuf()

    padded, zeros = PICTURE + bytes(-len(PICTURE) % 512), gzip.compress(bytes(1 << 20))
    start = b"".join(member(name, len(PICTURE)) + padded for name in ("a.png", "b.png")) + member("b.txt", 960 << 20)
    put(folder, {"a.tar.gz": gzip.compress(start) + zeros * 960 + gzip.compress(bytes(1024))})
    return ["--prompt", "a"]


def too_many_pixels(folder):
    put(folder, {"a.png": PICTURE, "big.png": encoded(Image.new("1", (16000, 16000)))})
    put(folder, {"a.jsonl": [{"images": ["a.png"]}, {"images": ["big.png"] * 5}]})
    return ["--prompt", "a"]


def backtracking_schema(folder):
    def line(pattern):
        schema = {"anyOf": [{"type": "string", "pattern": pattern, "maxLength": 3}, {"const": "x" * 60}]}
        return {"custom_id": pattern, "body": {"messages": "MESSAGES", "guided_json": {"const": "x" * 60} | schema}}

    lines = json.dumps([line("^b$"), line("^(x+)+b$")]).replace('"MESSAGES"', '[{"role": "user", "content": "a"}]')
    put(folder, {"a.jsonl": json.loads(lines)})
    return ["--max-new-tokens", "70"]


def gzip_body(folder, web):
    packer = zlib.compressobj(1, wbits=31)
    web.files[path := "/with/Content-Encoding/gzip/a"] = b"".join(packer.compress(bytes(1 << 20)) for _ in range(900))
    put(folder, {"a.jsonl": [{"image": f"{web.url}/a.png"}, {"image": web.url + path}]})
    return ["--prompt", "a", "--allow-host", web.host]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "error"),
    [
        (huge_sidecar, "its txt is too large"),
        (huge_text_in_a_tar, "its txt is too large"),
        (too_many_pixels, "set of pictures is too large"),
        (gzip_body, "unpacks to over"),
        (backtracking_schema, None),
    ],
)
def test_under_caps_on_memory_disk_and_time(tmp_path, smolvlm_folder, web, make, error, monkeypatch):
    # Arrow would otherwise reserve half of the cap in addresses that it never uses.
    monkeypatch.setenv("MIMALLOC_ARENA_RESERVE", "64MiB")

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))

    flags = make(tmp_path / "in", web) if make is gzip_body else make(tmp_path / "in")
    places = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--model", smolvlm_folder, "--device", "cpu"]
    subprocess.run([COMMAND, "run", *places, "--batch-size", "2", *flags], preexec_fn=cap, timeout=200, check=True)
    good, bad = read_folder(tmp_path / "out").to_pylist()
    assert good["generated_text"] is not None and (
        error in bad["error"] if error else bad["generated_text"].startswith('"xxx')
    )
