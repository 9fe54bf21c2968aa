"""Runs the commands of docs/recipes.md as they are written, on the real model or on a tiny one under its name."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from PIL import Image

from shardgen import Generator, Request
from support.jobs import COMMAND, read_folder, status_of, write_shard
from support.kubernetes import PROGRAMS, Cluster
from support.media import clip, encoded, picture
from support.programs import needs, program
from support.tars import read_back

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SECTIONS = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S))


@pytest.fixture
def follow(tmp_path, llama_folder, smolvlm_folder):
    (hub := tmp_path / "HuggingFaceTB").mkdir()
    (hub / "SmolLM2-135M-Instruct").symlink_to(llama_folder)
    (hub / "SmolVLM2-256M-Video-Instruct").symlink_to(smolvlm_folder)

    def run(title, block=None, bucket="", **variables):
        blocks = re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.S)
        script = "".join(blocks if block is None else blocks[block]).replace("s3://my-bucket", bucket)
        folders = [Path(COMMAND).parent, Path(program("kubectl") or COMMAND).parent, os.environ["PATH"]]
        environment = os.environ | {"PATH": os.pathsep.join(map(str, folders))} | variables
        return subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

    return run


@pytest.fixture
def photos(follow, tmp_path):
    """With these, a recipe gets the real model."""
    (tmp_path / "HuggingFaceTB/SmolVLM2-256M-Video-Instruct").unlink()
    (folder := tmp_path / "photos").mkdir()
    for name, file in (("cat", "chelsea.png"), ("cup", "coffee.png")):
        Image.open(files("skimage.data") / file).save(folder / f"{name}.jpg")
    return folder


def assert_cat_and_cup(texts):
    cat, cup = (text.lower() for text in texts)
    assert re.search("cat|kitten|tabby", cat) and re.search("cup|coffee|espresso|latte", cup), texts


def test_every_recipe_has_a_test():
    assert {"test_" + title.lower().replace(" ", "_") for title in SECTIONS} <= globals().keys()


def test_caption_a_folder(follow, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        picture(number).save(tmp_path / f"photos/{number}.jpg")
    follow("Caption a folder")
    rows = read_folder(tmp_path / "captions").to_pylist()
    # Compared word by word, because a sidecar has spaces for the answer's line breaks.
    captions = {f"photos/{row['id'][0]}.txt": row["generated_text"].split() for row in rows if row["status"] == "ok"}
    assert len(rows) == 3 and "2.jpg" in (tmp_path / "report.html").read_text()
    assert captions == {
        str(path.relative_to(tmp_path)): path.read_text().split() for path in tmp_path.glob("photos/*.txt")
    }


@needs("img2dataset")
@pytest.mark.parametrize("layout", ["webdataset", "files", "parquet"])
def test_recaption_a_webdataset(follow, photos, web, tmp_path, job, smolvlm_folder, layout):
    web.files |= {f"/{path.name}": path.read_bytes() for path in photos.iterdir()}
    urls = [f"{web.url}/{name}" for name in ("cat.jpg", "404/gone.jpg", "cup.jpg")]
    write_shard(tmp_path / "urls.parquet", url=urls, alt=["IMG_1", "IMG_2", "IMG_3"])
    flags = ["--url_list=urls.parquet", "--input_format=parquet", "--caption_col=alt", "--output_folder=wds"]
    flags += [f"--output_format={layout}", "--number_sample_per_shard=2", "--processes_count=1", "--thread_count=2"]
    quiet = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled"}  # or they would call home
    subprocess.run([program("img2dataset"), *flags], cwd=tmp_path, env=quiet, check=True, capture_output=True)
    if layout == "webdataset":
        follow("Recaption a WebDataset")
        before, after = (read_back(*sorted(tmp_path.glob(f"{name}/*.tar"))) for name in ("wds", "recaptioned"))
        assert [(one["__key__"], one["jpg"]) for one in after] == [(one["__key__"], one["jpg"]) for one in before]
        assert_cat_and_cup([sample["txt"].decode() for sample in after])
    outcome = job(input=tmp_path / "wds", model=smolvlm_folder, prompt_template="{txt} from {url}", max_new_tokens=1)
    rows = [row for row in outcome.table.to_pylist() if row["status"] != "invalid"]
    assert [(row["input_txt"], row["input_url"]) for row in rows] == [("IMG_1", urls[0]), ("IMG_3", urls[2])]
    assert status_of(outcome.output)["audit"]["ok"]
    seen = [
        Request(f"{row['input_txt']} from {row['input_url']}", image=photos / "cat.jpg", max_new_tokens=1)
        for row in rows
    ]
    expected = Generator(smolvlm_folder).generate(seen)
    assert [row["prompt_tokens"] for row in rows] == [result.prompt_tokens for result in expected]
    assert len(outcome.table) == 2 + (layout == "parquet")  # only there does a failed download have a row
    assert {event["event"] for event in outcome.events if "message" in event} <= {"many_truncated"}


def test_ask_several_things_about_each_picture(follow, photos, tmp_path):
    follow("Ask several things about each picture")
    rows = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    for name in ("short", "long"):
        assert_cat_and_cup([row[f"generated_{name}"] for row in rows])
    assert all(row["status_tags"] == "ok" and 1 <= len(json.loads(row["generated_tags"])) <= 3 for row in rows)


def test_make_a_lora_training_folder(follow, photos):
    (photos / "cup.txt").write_text("It is from a cafe.")
    shutil.copy(photos / "cat.jpg", photos / "done.jpg")
    (photos / "done.caption").write_text("mine")
    follow("Make a LoRA training folder")
    *texts, kept = [path.read_text() for path in sorted(photos.glob("*.caption"))]
    assert_cat_and_cup(texts)
    assert kept == "mine" and all(re.match("ohwx, [a-z]", text) for text in texts)


def test_caption_segments_of_a_long_video(follow, photos, tmp_path):
    frames = [Image.open(path).resize((320, 240)) for path in sorted(photos.iterdir()) for _ in range(20)]
    (tmp_path / "film.mp4").write_bytes(clip(frames, rate=5, format="mp4", codec="libx264"))
    follow("Caption segments of a long video")
    assert_cat_and_cup(read_folder(tmp_path / "captions")["generated_text"].to_pylist())


def test_caption_a_data_frame(photos, tmp_path):
    code = re.search(r"```python\n(.*?)```", SECTIONS["Caption a data frame"], re.S)[1]
    rows = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert_cat_and_cup([row["generated_text"] for row in rows])


def test_caption_an_imagefolder_dataset(follow, photos, tmp_path):
    (photos.rename(tmp_path / "dataset") / "metadata.csv").write_text("file_name,label\ncat.jpg,animal\ncup.jpg,drink")
    follow("Caption an ImageFolder dataset")
    assert_cat_and_cup(read_folder(tmp_path / "captions")["generated_text"].to_pylist())


def test_caption_parquet_on_s3(follow, s3_server):
    bucket = s3_server.new_folder()
    write_shard(f"{bucket}/input/a.parquet", jpg=[encoded(picture(n)) for n in range(3)], category=["a", "b", "c"])
    assert "Audit passed" in follow("Caption Parquet on S3", bucket=bucket)
    assert read_folder(f"{bucket}/output")["input_category"].to_pylist() == ["a", "b", "c"]


def test_generate_synthetic_text(follow, tmp_path):
    follow("Generate synthetic text")
    exported = list(map(json.loads, (tmp_path / "stories.jsonl").read_text().splitlines()))
    topics = [row["topic"] for row in csv.DictReader((tmp_path / "topics.csv").read_text().splitlines())]
    assert [row["input_topic"] for row in exported] == topics and topics[0] == topics[1]
    assert exported[0]["generated_text"] != exported[1]["generated_text"]


def test_label_a_corpus(follow, tmp_path):
    (tmp_path / "reviews.csv").write_text("text\nI loved it. A wonderful film!\nAwful. I hated every minute.\n")
    follow("Label a corpus")
    rows = list(map(json.loads, (tmp_path / "labels.jsonl").read_text().splitlines()))
    assert [row["generated_text"] for row in rows] == ["Positive", "Negative"]
    assert rows[0]["choice_probs"][0] > 0.5 > rows[1]["choice_probs"][0]


def test_draw_samples_and_keep_the_right_ones(follow, tmp_path):
    (tmp_path / "sums.csv").write_text("id,question,answer\neasy,What is 2 + 3?,5\nwrong,What is 2 + 2?,77\n")
    assert re.findall(r"^(easy|wrong) .*5", follow("Draw samples and keep the right ones"), re.M) == ["easy"]


def test_run_an_openai_batch_file(follow, tmp_path):
    body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "n": 2, "temperature": 1}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "requests.jsonl").write_text(json.dumps(line))
    follow("Run an OpenAI batch file")
    result = json.loads((tmp_path / "results.jsonl").read_text())
    assert result["custom_id"] == "a" and len(ChatCompletion.model_validate(result["response"]["body"]).choices) == 2


@needs(*PROGRAMS)
def test_run_on_kubernetes(follow, tmp_path, s3_server, llama_folder):
    bucket, manifests = s3_server.new_folder(), shutil.copytree(ROOT / "manifests", tmp_path / "manifests")
    write_shard(f"{bucket}/input/a.parquet", prompt=["a", "b"])
    # The edits that the recipe asks for.
    overlay = manifests / "overlays/many-on-s3/kustomization.yaml"
    overlay.write_text(
        overlay.read_text().replace("s3://my-bucket", bucket).replace("completions: 8", "completions: 1")
    )
    (manifests / "base/job.toml").write_text(f"model = '{llama_folder}'\nmax_new_tokens = 2\n")
    (tmp_path / "s3.env").write_text("".join(f"{k}={v}\n" for k, v in os.environ.items() if k.startswith("AWS_")))
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.start()
        variables = {"KUBECONFIG": str(tmp_path / "cluster/config"), "HOME": str(tmp_path), "HF_TOKEN": "none"}
        follow("Run on Kubernetes", 0, **variables)
        cluster.waiting_pods("shardgen", 1)[0].start().finish()
        assert "condition met" in follow("Run on Kubernetes", 1, bucket, **variables)
    assert status_of(f"{bucket}/output")["rows_done"] == 2
