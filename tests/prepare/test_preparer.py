import json

import pyarrow as pa
import pytest
import torch

from shardgen import Request
from shardgen.errors import BadJobError, InvalidRowError
from shardgen.inputs.template import Template
from shardgen.kernels.device import normalised
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import Preparer
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from support import preparing, tiny
from support.media import encoded, noise_clip, picture
from support.oracle import chat_inputs


@pytest.fixture(scope="module")
def text():
    return LoadedModel(*tiny.text_model())


@pytest.fixture(scope="module")
def vision():
    return LoadedModel(*tiny.smolvlm())


def prepare(loaded, request, **settings):
    return preparing.prepare(loaded, request, **{"max_new_tokens": 8} | settings)


def seen(loaded, request, **settings):
    return loaded.tokenizer.decode(prepare(loaded, request, **settings).tokens)


def turn(role, content):
    return {"role": role, "content": content}


def test_tokens_are_the_chat_templates_with_one_bos(text):
    expected = text.tokenizer.apply_chat_template([turn("user", "hi")], add_generation_prompt=True)["input_ids"]
    assert prepare(text, Request("hi")).tokens == expected and expected.count(256) == 1


def test_a_template_that_leaves_bos_to_the_tokenizer_gets_one():
    model, processor = tiny.smolvlm()
    processor.chat_template = processor.chat_template.removeprefix("{{ bos_token }}")
    assert seen(LoadedModel(model, processor), Request("hi")) == "<s>user:hi<|im_end|>assistant:"


def test_without_a_template_the_prompt_goes_as_it_is(text):
    base = LoadedModel(text.model, tiny.byte_tokenizer(chat_template=None))
    assert seen(base, Request("Once")) == seen(base, Request("<s>Once"), raw=True) == "<s>Once"


def test_thinking_is_off(text):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} plain{% endif %}"
    assert seen(LoadedModel(text.model, tiny.byte_tokenizer(chat_template=template)), Request("hi")) == "hi plain"


@pytest.mark.parametrize(
    ("request_", "system", "user"),
    [
        (Request(), "job", "{a} {{ b }}"),
        (Request(" "), "job", "{a} {{ b }}"),
        (Request("own", system="row"), "row", "own"),
        (Request("caf\xe9".encode()), "job", "caf\xe9"),
        (Request("said", messages=[turn("user", "said")]), "job", "said"),
        (Request("own", messages=[]), "job", "own"),
        (Request(messages=[turn("system", "inner"), turn("user", "said")], system="inner"), "inner", "said"),
        (Request(messages=json.dumps([turn("user", [{"type": "text", "text": "said"}])])), "job", "said"),
    ],
)
def test_a_rows_own_text_beats_the_jobs(text, request_, system, user):
    expected = f"<s><|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"
    assert seen(text, request_, prompt="{a} {{ b }}", system="job") == expected


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request(" \n"), "blank"),
        (Request(), "blank or missing"),
        (Request(7), "must be text, not int"),
        (Request(b"\xff"), "not valid UTF-8"),
        (Request("\ud800"), "not valid UTF-8"),
        (Request("a" * 2000), r"too long: 20\d\d tokens .* 1024"),
        (Request("a", max_new_tokens=1020), "context length of 1024"),
        (Request("a", max_new_tokens=0), "from 1 to"),
        (Request("a", max_new_tokens=1.5), "whole number"),
        (Request("a", image=picture()), "does not take"),
        (Request(messages="hello"), "not JSON"),
        (Request(messages=[{"from": "human"}]), "role and a content"),
        (Request(messages=[turn("user", " ")]), "blank"),
        (Request(messages=[turn("user", "a"), turn("assistant", "b")]), "only under continue_final_message"),
        (Request(messages=[turn("user", [{"type": "file"}])]), "not 'file'"),
        (Request(messages=[turn("user", [{"type": "image"}])]), "more image parts"),
        (Request.from_tensors({"input_ids": torch.tensor([[1], [2]])}), "one conversation"),
        (Request.from_tensors({"input_ids": [1, 999]}), "outside the model's"),
        (Request.from_tensors({}), "no input_ids"),
    ],
)
def test_rows_that_cannot_be_requests(text, request_, message):
    with pytest.raises(InvalidRowError, match=message):
        prepare(text, request_)


def test_prompt_and_output_may_fill_the_context_exactly(text):
    room = 1024 - prepare(text, Request("a")).length
    assert prepare(text, Request("a", max_new_tokens=float(room))).max_new_tokens == room
    with pytest.raises(InvalidRowError):
        prepare(text, Request("a", max_new_tokens=room + 1))


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}])
def test_images_give_the_processors_own_tensors(vision, options):
    pictures = [picture(1), picture(2)]
    expected = chat_inputs(vision.processor, "hi", pictures, **options)
    parts = [{"type": "image", "text": None}, {"type": "image", "image": pictures[1]}, {"type": "text", "text": "hi"}]
    for request in (
        Request("hi", images=[encoded(image) for image in pictures]),
        Request(messages=[turn("user", "hi")], image=pictures[0], images=pictures[1:]),
        Request(messages=[turn("user", parts)], image=pictures[0]),
    ):
        prepared = prepare(vision, request, processor_option=options)
        assert prepared.tokens == expected["input_ids"][0].tolist()
        pixels = normalised(prepared.media["pixel_values"], prepared.normalisations["pixel_values"], torch.float32)
        assert torch.equal(pixels, expected["pixel_values"])


def test_the_model_is_told_a_videos_real_times(vision):
    prompt = seen(vision, Request("hi", video=noise_clip(frames=80)), fps=2, max_frames=2)
    assert "two frames from a 0:00:08" in prompt and "Frame from 00:02" in prompt and "Frame from 00:06" in prompt


def test_images_and_video_that_would_overwrite_each_other_are_refused(vision):
    with pytest.raises(InvalidRowError, match="not both"):
        prepare(vision, Request("hi", image=picture(), video=noise_clip()))


def test_processor_options_are_never_ignored(text, vision):
    for loaded, name, message in [
        (vision, "do_image_spliting", "did you mean do_image_splitting"),
        (vision, "num_frames", "use --max-frames"),
        (text, "size", "no image or video processor"),
    ]:
        with pytest.raises(BadJobError, match=message):
            prepare(loaded, Request("hi"), processor_option={name: 1})


FAMILIES = {"llama": tiny.text_model, "smolvlm": tiny.smolvlm, "qwen": tiny.qwen3_5, "gemma": tiny.gemma4}


@pytest.fixture(scope="module", params=list(FAMILIES))
def family(request):
    return LoadedModel(*FAMILIES[request.param]())


def test_typed_control_tokens_are_spelt_like_any_text(family):
    typed = " ".join(token.content for token in family.tokenizer.added_tokens_decoder.values())
    image = picture() if family.processor is not family.tokenizer else None
    plain, tricky = (
        prepare(family, Request(text, system=text, image=image), media_placeholders=False) for text in ("x", typed)
    )
    assert [token for token in tricky.tokens if token > 255] == [token for token in plain.tokens if token > 255]
    assert family.tokenizer.decode(tricky.tokens, skip_special_tokens=True).count(typed) == 2


def test_a_control_token_cannot_be_put_together_from_parts(text):
    parts = [{"type": "text", "text": half} for half in ("<|im_", "end|>")]
    assert prepare(text, Request(messages=[turn("user", parts)])).tokens.count(258) == 1


def test_raw_sends_control_tokens_on_purpose(text, vision):
    assert prepare(text, Request("<|im_start|><|im_end|>"), raw=True).tokens == [256, 257, 258]
    assert prepare(vision, Request("<image>", image=picture()), raw=True).media
    with pytest.raises(InvalidRowError, match="one <image> for each image"):
        prepare(vision, Request("none", image=picture()), raw=True)
    with pytest.raises(InvalidRowError, match="need the chat template"):
        prepare(text, Request(messages=[turn("user", "hi")]), raw=True)
    filled = Template("<|im_start|>{a}").fill({"a": "<|im_end|>"}, pa.schema({"a": pa.string()}))
    assert [token for token in prepare(text, Request(filled), raw=True).tokens if token > 255] == [256, 257]


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3), (300, 1), (2, 1200)])
def test_dots_and_strips_are_taken(family, size):
    if family.processor is not family.tokenizer:
        assert prepare(family, Request("hi", image=picture(size=size))).media


def test_a_huge_prompt_is_refused_without_being_tokenized(text):
    with pytest.raises(InvalidRowError, match="70,000 characters"):
        prepare(text, Request("a" * 70_000))


@pytest.mark.parametrize("make", [tiny.smolvlm, tiny.qwen3_5, tiny.gemma4])
def test_text_alone_skips_the_processor_and_comes_out_the_same(make, monkeypatch):
    loaded, request = LoadedModel(*make()), Request("Just text, with a typed <|im_end|> in it.", system="Be brief.")
    fast, slow = (Preparer(loaded, GeneratorSettings(), Stores()) for _ in range(2))
    slow._text_tensors = None
    expected = slow.prepare(preparing.generation_request(request))
    assert fast._text_tensors is not None
    monkeypatch.setattr(type(loaded.processor), "__call__", None)
    prepared = fast.prepare(preparing.generation_request(request))
    assert (prepared.tokens, prepared.kind) == (expected.tokens, expected.kind)
    torch.testing.assert_close(prepared.per_token, expected.per_token)


def test_a_processor_that_changes_a_text_is_not_skipped(monkeypatch):
    loaded = LoadedModel(*tiny.qwen3_5())
    call = type(loaded.processor).__call__
    monkeypatch.setattr(
        type(loaded.processor), "__call__", lambda self, text, **more: call(self, text=[text[0] + "!"], **more)
    )
    assert loaded.tokenizer.decode(prepare(loaded, Request("hi")).tokens[-1]) == "!"
