"""Tiny models under their families' real chat templates, which the trl package has."""

from copy import copy
from functools import cache, partial
from importlib.metadata import distribution

import pytest

from shardgen import Generator, Request
from shardgen.errors import BadJobError
from shardgen.models.loading import LoadedModel
from support import preparing, tiny
from support.media import noise_clip, picture
from support.oracle import assert_greedy

QWEN_TOKENS, GEMMA_TOKENS = ["<think>", "</think>"], ["<|channel>", "<channel|>", "<|turn>", "<turn|>", "<|think|>"]
TEMPLATES = {
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"), (tiny.qwen3_5, QWEN_TOKENS)),
    "qwen3_vl": (tiny.qwen_vl, []),
    "qwen2_5_vl": (partial(tiny.qwen_vl, "qwen2_5_vl"), []),
    "gemma4_v5": (tiny.gemma4, GEMMA_TOKENS),
    "gemma4_v10": (partial(tiny.gemma4, "31B"), GEMMA_TOKENS),
    "gemma4_v10 unified": (tiny.gemma4_unified, GEMMA_TOKENS),
}


@cache
def under(name):
    (make, tokens), path = TEMPLATES[name], f"trl/chat_templates/{name.split()[0]}.jinja"
    model, processor = make(vocab_size=300, max_position_embeddings=4096)
    processor.tokenizer.add_tokens(tokens, special_tokens=tokens is GEMMA_TOKENS)
    processor.chat_template = distribution("trl").locate_file(path).read_text()
    return model, processor, Generator(model, processor, max_new_tokens=3)


def theirs(processor, system, images, prefix="", **options):
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "What is it?"}]
    chat = [{"role": "system", "content": [{"type": "text", "text": system}]}] * bool(system)
    chat += [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options) + prefix
    media = {"images": [images]} if images else {}
    return processor(text=[text], **media, add_special_tokens=not text.startswith("<s>"), return_tensors="pt")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_model_gets_what_its_own_template_and_processor_give(name):
    model, processor, generator = under(name)
    assert generator.engine == ("padded" if "unified" in name else "continuous")
    can_think = bool(TEMPLATES[name][1])
    for settings in [{}, {"answer_prefix": "It is"}, *[{"thinking": True}] * can_think]:
        rows = [(None, []), ("Be brief.", [picture(1), picture(2)])]
        requests = [Request("What is it?", system=system, images=images) for system, images in rows]
        *results, clip = generator.generate([*requests, Request("What is it?", video=noise_clip())], **settings)
        options = {"enable_thinking": "thinking" in settings} if can_think else {}
        for row, result in zip(rows, results, strict=True):
            inputs = theirs(processor, *row, settings.get("answer_prefix", ""), **options)
            assert result.prompt_tokens == inputs["input_ids"].numel()
            assert_greedy(model, inputs, result.token_ids)
        assert clip.token_ids and clip.prompt_tokens > results[0].prompt_tokens
        # Qwen's templates open the thinking, and Gemma's leave that to the model. Closed, it is no reasoning.
        assert bool(results[0].reasoning) == ("thinking" in settings and "qwen" in name)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10"])
def test_a_choice_follows_a_thinking_block_that_the_template_has_closed(name):
    (result,) = under(name)[2].generate("Is it?", choice=["Yes"], logprobs=True)
    assert "".join(result.tokens[:-1]).strip().lower() == "yes"


def test_a_template_option_reaches_the_template_or_is_refused():
    model, processor, generator = under("qwen3_8")
    (result,) = generator.generate("What is it?", thinking=True, template_option=["reasoning_effort=low"])
    inputs, usual = (theirs(processor, None, [], **options) for options in ({"reasoning_effort": "low"}, {}))
    assert result.prompt_tokens == inputs["input_ids"].numel() != usual["input_ids"].numel()
    for option, message in (
        ("reasoning_efort=low", "did you mean reasoning_effort"),
        ("enable_thinking=true", "use --thinking"),
        ("reasoning_effort=some", "Unexpected reasoning effort"),
    ):
        with pytest.raises(BadJobError, match=message):
            Generator(model, processor, thinking=True, template_option=option)


@cache
def trl_templates():
    """Gemma 3's get Gemma 4's token for a picture."""
    folder = distribution("trl").locate_file("trl/chat_templates")
    paths = sorted(path for family in ("qwen", "gemma", "llama") for path in folder.glob(f"{family}*.jinja"))
    return {path.stem: path.read_text().replace("<start_of_image>", "<|image|>") for path in paths}


@cache
def family(name):
    return {"qwen": tiny.qwen3_5, "gemm": tiny.gemma4, "llam": tiny.llava, "text": tiny.text_model}[name]()


def prompt_under(template, name, request):
    model, processor = family(name)
    (processor := copy(processor)).chat_template = template
    prepared = preparing.prepare(LoadedModel(model, processor), request, max_new_tokens=1)
    return getattr(processor, "tokenizer", processor).decode(prepared.tokens), prepared


@pytest.mark.parametrize("with_vision", [False, True])
@pytest.mark.parametrize("name", trl_templates())
def test_every_template_gets_the_form_that_it_takes(name, with_vision):
    texts = {"system": "Be brief.", "user": "Who is it?", "assistant": "A cat."}
    texts = {
        role: text for role, text in texts.items() if role != "system" or name.removesuffix("_training") != "gemma"
    }
    messages = [*({"role": role, "content": text} for role, text in texts.items()), {"role": "user", "content": "Why?"}]
    request = Request(messages=messages, images=[picture(1)] * with_vision)
    prompt, prepared = prompt_under(trl_templates()[name], name[:4] if with_vision else "text", request)
    assert all(text in prompt for text in [*texts.values(), "Why?"]) and "'type'" not in prompt
    assert bool(prepared.media) == with_vision


# As JoyCaption's does, it calls string methods on the content, and writes the picture's token itself.
WRITES_THE_TOKEN = (
    "{% for turn in messages %}[{{ turn.role }}]{% if turn.role == 'user' %}<image>"
    "{{ turn.content.replace('<image>', '').lstrip() }}{% else %}{{ turn.content + '' }}{% endif %}{% endfor %}[bot]"
)


def test_a_template_may_take_strings_and_write_the_pictures_token_itself():
    model, processor = tiny.llava()
    processor.chat_template = WRITES_THE_TOKEN
    requests = [Request("What?", system="Be brief.", images=[picture(n) for n in range(count)]) for count in (1, 2)]
    one, two = Generator(model, processor, max_new_tokens=3).generate(requests)
    inputs = processor(text=["[system]Be brief.[user]<image>What?[bot]"], images=[picture(0)], return_tensors="pt")
    assert one.prompt_tokens == inputs["input_ids"].numel()
    assert_greedy(model, inputs, one.token_ids)
    assert two.status == "invalid" and "no place for the row's 2 pictures" in two.error
