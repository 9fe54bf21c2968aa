"""`--max-image-tokens` and `--max-video-tokens`, against the processors' own counts and pixels."""

import io
import random
from copy import deepcopy
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFilter, ImageOps, JpegImagePlugin

from shardgen import Generator, Request
from shardgen.errors import BadJobError
from shardgen.kernels.device import normalised
from shardgen.models.loading import LoadedModel
from shardgen.outputs import fingerprint
from shardgen.prepare.preparer import Preparer
from shardgen.settings import GeneratorSettings
from support import preparing, tiny
from support.jobs import write_shard
from support.media import clip, encoded, picture
from support.oracle import chat_inputs


def smolvlm():
    model, processor = tiny.smolvlm()
    processor.image_processor.size = type(processor.image_processor.size)(longest_edge=128)
    return model, processor


def internvl():
    model, processor = tiny.internvl()
    processor.image_processor.max_patches = 12
    return model, processor


def pixtral():
    """A family that we know nothing of."""
    tokenizer = tiny.byte_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], None)
    part = transformers.PixtralImageProcessor(size={"longest_edge": 160})
    processor = transformers.PixtralProcessor(part, tokenizer, chat_template=tiny._parts_template(image="[IMG]"))
    return tiny.text_model(vocab_size=300)[0], processor


FAMILIES = {
    "qwen3.5": tiny.qwen3_5,
    "qwen2.5": partial(tiny.qwen_vl, "qwen2_5_vl"),
    "gemma4": tiny.gemma4,
    "smolvlm": smolvlm,
    "internvl": internvl,
    "pixtral": pixtral,
}


@cache
def loaded(name):
    model, processor = FAMILIES[name]()
    model.config.get_text_config().max_position_embeddings = 10**5
    return LoadedModel(model, processor)


def prepare(model, request, **settings):
    return preparing.prepare(model, request, **settings)


def media_tokens(model, tokens):
    names = [getattr(model.processor, f"{kind}_token", None) for kind in ("image", "video")]
    return int(np.isin(tokens, model.tokenizer.convert_tokens_to_ids([str(name) for name in names if name])).sum())


def pixels_of(prepared, name="pixel_values"):
    return normalised(prepared.media[name], prepared.normalisations.get(name), torch.float32)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_picture_keeps_to_the_limit_and_within_it_has_the_processors_own_pixels(name):
    model, rng, outcomes = loaded(name), random.Random(name), set()
    for seed in range(40):
        image, limit = picture(seed, [int(12 * 40 ** rng.random()) for _ in "wh"]), rng.choice([4, 9, 20, 30, 69])
        file = encoded(image, rng.choice(["PNG", "JPEG"]))
        theirs = chat_inputs(model.processor, "Hi", [Image.open(io.BytesIO(file))])
        ours = prepare(model, Request("Hi", image=file), max_image_tokens=limit)
        assert 0 < media_tokens(model, ours.tokens) <= limit
        outcomes.add(is_within := media_tokens(model, theirs["input_ids"]) <= limit)
        assert not is_within or pixels_of(ours).equal(theirs["pixel_values"])
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "pixtral"])
def test_most_of_the_limit_is_used(name):
    assert (
        media_tokens(
            loaded(name), prepare(loaded(name), Request("Hi", image=picture(0, (640, 480))), max_image_tokens=20).tokens
        )
        >= 10
    )


def test_a_picture_within_the_limit_is_exact_beside_one_that_is_not():
    model, small = loaded("qwen3.5"), picture(1, (75, 50))
    ours = prepare(model, Request("Hi", images=[small, picture(2, (400, 300))]), max_image_tokens=6)
    theirs = chat_inputs(model.processor, "Hi", [small])["pixel_values"]
    assert ours.media["image_grid_thw"].tolist() == [[1, 4, 4], [1, 4, 4]] and pixels_of(ours)[:16].equal(theirs)


@pytest.mark.parametrize("form", ["file", "frames"])
@pytest.mark.parametrize("name", [*FAMILIES][:-1])
def test_a_clip_keeps_to_the_limit(name, form):
    model, frames = loaded(name), [picture(seed, (192, 128)) for seed in range(9)]
    request, options = Request("Hi", video=clip(frames) if form == "file" else frames), {"fps": 10, "max_frames": 9}
    free = prepare(model, request, max_video_tokens=0, **options)
    whole = media_tokens(model, free.tokens)
    for limit in (4, whole // 2, whole - 1):
        assert (
            limit // 4 < media_tokens(model, prepare(model, request, max_video_tokens=limit, **options).tokens) <= limit
        )
    within = prepare(model, request, max_video_tokens=whole, **options)
    assert within.tokens == free.tokens and all(within.media[one].equal(free.media[one]) for one in free.media)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen2.5", "gemma4"])
@pytest.mark.parametrize(
    "options", [{}, {"do_normalize": True, "image_mean": [0.1, 0.5, 0.7], "image_std": [0.2, 0.3, 0.4]}]
)
def test_bytes_become_the_processors_own_numbers(name, options):
    model, frames = loaded(name), [picture(seed, (96, 64)) for seed in range(2)]
    request = Request("Hi", video=frames, image=frames[0])
    ours = prepare(model, request, fps=1, processor_option=options)
    theirs = chat_inputs(model.processor, "Hi", frames[:1], frames, **options)
    for tensor in ("pixel_values", "pixel_values_videos"):
        is_real = theirs[tensor] != 0  # Gemma's padding
        assert ours.media[tensor].dtype == torch.uint8 and pixels_of(ours, tensor)[is_real].equal(
            theirs[tensor][is_real]
        )


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_small_and_upright_and_looks_the_same(monkeypatch, orientation):
    (exif := Image.Exif())[0x0112], decoded, load = orientation, set(), JpegImagePlugin.JpegImageFile.load
    photo = picture(0, (160, 96)).resize((1600, 960)).filter(ImageFilter.GaussianBlur(2))
    file, model = encoded(photo, "JPEG", quality=90, exif=exif), loaded("qwen3.5")
    whole = encoded(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: decoded.add(self.size) or load(self))
    ours, theirs = (prepare(model, Request("Hi", image=one), max_image_tokens=15) for one in (file, whole))
    assert decoded == {(400, 240)} and ours.media["image_grid_thw"].tolist() == [
        [1, 6, 10] if orientation == 1 else [1, 10, 6]
    ]
    error = (ours.media["pixel_values"].float() - theirs.media["pixel_values"].float()).square().mean()
    assert 10 * torch.log10(255**2 / error) > 40


def test_the_default_applies_unless_the_processor_is_given_a_size():
    model, processor = tiny.qwen3_5(max_position_embeddings=4096)
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=1024, longest_edge=2**24)
    model, request = LoadedModel(model, processor), Request("Hi", image=encoded(Image.new("RGB", (1600, 1280)), "JPEG"))
    sized = {"processor_option": {"size": {"shortest_edge": 1024, "longest_edge": 2**24}}}
    counts = [
        media_tokens(model, prepare(model, request, **one).tokens) for one in ({}, {"max_image_tokens": 0}, sized)
    ]
    assert counts == [1280, 2000, 2000]


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (tiny.llava, {"max_image_tokens": 9}, "is 9, and this model needs 16"),
        (tiny.smolvlm, {"max_image_tokens": 3}, "is 3, and this model needs 4"),
        (tiny.llava, {"max_video_tokens": 9}, "takes no video"),
        (tiny.text_model, {"max_image_tokens": 9}, "takes no image"),
    ],
)
def test_a_limit_that_cannot_hold_is_refused(make, settings, cause):
    with pytest.raises(BadJobError, match=cause):
        Generator(*make(), **settings)


@pytest.fixture
def captions(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(seed, (160, 160))) for seed in range(3)])
    return partial(job, model=tiny.save(tmp_path / "model", *tiny.qwen3_5()), prompt="Hi")


def test_a_changed_limit_is_another_job(captions, engine):
    lengths = captions(engine=engine).column("prompt_tokens")
    assert "max_image_tokens (--max-image-tokens) was 1280, and is 4" in captions(max_image_tokens=4).end["error"]
    assert captions(max_video_tokens=4, overwrite=True).end["rows_generated"] == 0
    assert captions(max_image_tokens=4, overwrite=True).column("prompt_tokens") == [n - 21 for n in lengths]


def test_a_job_that_was_begun_without_the_limits_goes_on_without_them(captions, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(fingerprint, "ANSWER_SETTINGS", (*fingerprint.FOR_EVERY_ROW, *fingerprint.FOR_SOME_ROWS))
        earlier.setattr(fingerprint, "MEDIA_LIMITS", {})
        (length,) = captions(limit=1).column("prompt_tokens")
    seen, init = [], Preparer.__init__
    monkeypatch.setattr(Preparer, "__init__", lambda *given: seen.append(given[2].max_image_tokens) or init(*given))
    assert captions(limit=2).end["rows_generated"] == 1 and set(seen) == {0}
    assert captions(max_image_tokens=0).end["rows_generated"] == 1
    assert captions(max_image_tokens=4).code == 2
    assert captions(max_image_tokens=4, overwrite=True).column("prompt_tokens") == [length - 21] * 3


def test_an_earlier_job_that_drops_its_size_gets_the_limits(captions, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(fingerprint, "ANSWER_SETTINGS", (*fingerprint.FOR_EVERY_ROW, *fingerprint.FOR_SOME_ROWS))
        earlier.setattr(GeneratorSettings, "replaced_limits", {})
        captions(processor_option={"size": {"shortest_edge": 1024, "longest_edge": 4096}})
    seen, init = [], Preparer.__init__
    monkeypatch.setattr(Preparer, "__init__", lambda *given: seen.append(given[2].max_image_tokens) or init(*given))
    assert captions(overwrite=True).end["rows_generated"] == 3 and set(seen) == {1280}


def test_a_slideshow_is_sized_by_the_frames_that_it_has():
    model, request = loaded("qwen2.5"), Request("Hi", video=clip([picture(n, (160, 160)) for n in range(4)], rate=1))
    free, limited = (prepare(model, request, fps=8, max_video_tokens=limit) for limit in (0, 50))
    assert media_tokens(model, free.tokens) == 50 and limited.tokens == free.tokens


def test_a_size_for_clips_leaves_the_limit_for_pictures():
    assert GeneratorSettings(processor_option={"max_video_tokens": 9}).replaced_limits.keys() == {"max_video_tokens"}


def test_a_limit_never_undoes_the_processors_own_cap():
    model, request = loaded("qwen3.5"), Request("Hi", video=[picture(n, (192, 128)) for n in range(2)])
    (processor := deepcopy(model.processor)).video_processor.max_video_tokens = 6
    if "cap_pixels_per_frame" not in processor.video_processor.valid_kwargs.__annotations__:
        pytest.skip("this transformers has no such cap")
    model, capped = LoadedModel(model.model, processor), {"processor_option": {"cap_pixels_per_frame": True}}
    free, limited = (prepare(model, request, fps=1, max_video_tokens=limit, **capped) for limit in (0, 20))
    assert limited.tokens == free.tokens
