"""The real command on real small models, which are downloaded on first use."""

import re
from importlib.resources import files

import pytest
import torch
import transformers
from PIL import Image

from shardgen import Generator, Request
from shardgen.models.families import VISION_ENCODERS
from support.jobs import run_command, write_shard
from support.media import clip
from support.oracle import assert_greedy, chat_inputs

pytestmark = pytest.mark.slow

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def photo(name):
    return files("skimage.data") / name


def test_text(engine, tmp_path):
    prompts = ["What is the capital of France?", "Write a long story about a lighthouse keeper and his dog.", "Hi!"]
    shard = write_shard(tmp_path / "a.parquet", prompt=[*prompts, " "])
    flags = ["--input", shard, "--model", TEXT_MODEL, "--engine", engine, "--max-new-tokens", 24, "--token-ids"]
    outcome = run_command(tmp_path / "out", *flags, "--max-padding-ratio", 2, "--device", "cpu")

    assert outcome.code == 0, outcome.stderr
    assert outcome.column("status")[:2] == ["ok", "truncated"] and outcome.column("status")[3] == "invalid"
    assert "Paris" in outcome.column("generated_text")[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    for prompt, tokens in zip(prompts, outcome.column("token_ids"), strict=False):
        assert_greedy(model, chat_inputs(tokenizer, prompt), tokens)

    commit = outcome.events.named("model_loaded")[0]["revision"]
    assert len(commit) == 40 and run_command(tmp_path / "out", *flags, "--revision", commit).end["exit_code"] == 0
    assert "revision" in run_command(tmp_path / "out", *flags, "--revision", "v2").end["error"]


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captions")
    cup = Image.open(photo("coffee.png"))
    shard = write_shard(
        folder / "mixed.parquet",
        prompt=["What animal is this?", "What drink is this?", "What is the capital of France?"],
        image=[photo("chelsea.png").read_bytes(), None, None],
        video=[None, clip([cup] * 20, format="mp4", codec="libx264"), None],
    )
    flags = ["--input", shard, "--model", VISION_MODEL, "--processor-option", "do_image_splitting=false"]
    flags += ["--max-new-tokens", 20, "--token-ids", "--device", "cpu"]
    return {engine: run_command(folder / engine, *flags, "--engine", engine) for engine in ("auto", "padded")}


def test_a_photo_a_clip_and_text_in_one_shard(captions):
    outcome = captions["auto"]
    assert outcome.code == 0 and outcome.stderr == ""
    assert outcome.events.named("model_loaded")[0]["engine"] == "continuous"
    for word, text in zip(["cat", "coffee|latte|espresso", "paris"], outcome.column("generated_text"), strict=True):
        assert re.search(word, text.lower())
    assert outcome.table == captions["padded"].table


def test_the_caption_is_the_models_own(captions):
    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL)
    inputs = chat_inputs(
        processor, "What animal is this?", [Image.open(photo("chelsea.png"))], do_image_splitting=False
    )
    assert_greedy(model, inputs, captions["auto"].column("token_ids")[0])


@pytest.mark.parametrize("general_route", [False, True])
def test_a_real_idefics3_captions(job, tmp_path, monkeypatch, general_route):
    if general_route:
        monkeypatch.delitem(VISION_ENCODERS, "idefics3")
    name, images = "HuggingFaceTB/SmolVLM-256M-Instruct", [photo("chelsea.png"), photo("coffee.png")]
    write_shard(tmp_path / "in/a.parquet", image=[image.read_bytes() for image in images])
    settings = {"model": name, "processor_option": {"do_image_splitting": False}, "prompt": "What is this?"}
    outcome = job(**settings, max_new_tokens=16, token_ids=True)
    assert outcome.events.named("model_loaded")[0]["engine"] == "continuous"
    assert re.search("cat.*(coffee|cup)", " ".join(outcome.column("generated_text")).lower(), re.S)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = chat_inputs(processor, "What is this?", [Image.open(images[1])], do_image_splitting=False)
    assert_greedy(model, inputs, outcome.column("token_ids")[1])


def test_a_choice_gets_the_space_that_the_real_template_puts_before_an_answer():
    generator = Generator(VISION_MODEL, processor_option={"do_image_splitting": False}, device="cpu", logprobs=True)
    (result,) = generator.generate(
        [Request("What animal is this?", image=photo("chelsea.png"))], choice=["Dog.", "Cat."]
    )
    assert result.generated_text == "Cat." and result.choice_probs[1] > 0.9
    assert result.tokens == [" cat", "<end_of_utterance>"]  # the spelling that the model finds likeliest
