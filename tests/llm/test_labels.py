"""Choices, log probabilities and samples, against transformers' own forward pass."""

import math
from functools import partial

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardgen import Generator, JobSpec, Request
from shardgen.engine import build
from shardgen.engine.token_texts import TokenTexts
from shardgen.models.loading import LoadedModel
from shardgen.types.answer import token_bytes
from support import tiny
from support.families import Oracle
from support.media import picture
from support.oracle import chat_inputs, choice_logprobs, logprobs_after

pytestmark = pytest.mark.usefixtures("windows_fill")

MODELS = {"llama": tiny.text_model, "qwen3.5": tiny.qwen3_5, "gemma4": tiny.gemma4, "31B": partial(tiny.gemma4, "31B")}
# Some start alike, one starts two others, and one is longer than a page and a sliding window.
CHOICES = ["no", "n", "not", "ye", "é", "y" + " long" * 10]
INSTRUCTION = "Sort this into one of the kinds. " * 2


def rows_for(processor):
    rows = [(text, []) for text in ("a", INSTRUCTION + "one", INSTRUCTION + "two", INSTRUCTION + "three")]
    rows += [("this?", [picture(n, (150, 100))]) for n in (1, 2) if hasattr(processor, "tokenizer")]
    return [Request(text, images=images) for text, images in rows], [chat_inputs(processor, *row) for row in rows]


@pytest.mark.parametrize("name", MODELS)
def test_choices_are_scored_whole(name, engine):
    model, processor = MODELS[name]()
    loaded, (requests, inputs) = LoadedModel(model, processor), rows_for(processor)
    encode = partial(loaded.tokenizer.encode, add_special_tokens=False)
    tokens = [[tuple(encode(gap + one)) for gap in ("", " ") for one in (name, name.capitalize())] for name in CHOICES]
    results = Generator(model, processor, engine=engine, choice=CHOICES, top_logprobs=2).generate(requests)
    for result, own in zip(results, inputs, strict=True):
        totals = choice_logprobs(model, own, tokens, [*loaded.end_tokens, *encode(".!,;\n")])
        expected = totals.softmax(0)
        assert result.choice_mass == pytest.approx(totals.exp().sum().item(), rel=1e-3)
        # As logarithms, since a random model gives a long choice next to nothing.
        torch.testing.assert_close(
            torch.tensor(result.choice_probs, dtype=float).log(), expected.log(), atol=1e-3, rtol=0
        )
        assert (result.generated_text, result.status) == (CHOICES[expected.argmax()], "empty")
        assert (
            tuple(result.token_ids[:-1]) in tokens[expected.argmax()]
            and result.prompt_tokens == own["input_ids"].numel()
        )
        assert_logprobs(model, own, result)


def assert_logprobs(model, inputs, result):
    expected, close = logprobs_after(model, inputs, result.token_ids[:-1]), partial(pytest.approx, abs=1e-3)
    own = expected[range(len(expected)), result.token_ids]
    assert result.token_logprobs == close(own.tolist()) and result.logprob == close(own.sum().item())
    for top, line in zip(result.top_logprobs, expected, strict=True):
        assert [one["logprob"] for one in top] == close(line.topk(2).values.tolist())
        assert [one["logprob"] for one in top] == close(line[[one["token_id"] for one in top]].tolist())


@pytest.mark.parametrize("way", [{"engine": "padded"}, {}, {"drafter": "ngram"}], ids=str)
@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_log_probabilities_are_the_models_own_and_samples_are_independent(name, way):
    model, processor = MODELS[name]()
    requests, inputs = rows_for(processor)
    sampling = {"temperature": 0.8, "top_k": 4, "repetition_penalty": 1.2, "max_new_tokens": 12, "top_logprobs": 2}
    generator = Generator(model, processor, **sampling, **way)
    singles, threes, twos = (generator.generate(requests, n=n) for n in (1, 3, 2))
    for single, three, two, own in zip(singles, threes, twos, inputs, strict=True):
        assert_logprobs(model, own, single)
        texts = [sample["text"] for sample in three.samples]
        assert single.samples is None and single.generated_text == three.generated_text == texts[0]
        assert len(set(texts)) > 1 and [sample["text"] for sample in two.samples] == texts[:2]
    # A later sample goes on from the shared prompt, with its pages and recurrent state.
    tokenizer = getattr(processor, "tokenizer", processor)
    ids = {TokenTexts(tokenizer)[token]: token for token in range(len(tokenizer))}
    for three, own in zip(threes, inputs, strict=True):
        tokens = [ids[text] for text in three.samples[2]["tokens"]]
        expected = logprobs_after(model, own, tokens[:-1])[range(len(tokens)), tokens]
        assert three.samples[2]["logprob"] == pytest.approx(expected.sum().item(), abs=1e-3)


def test_accepted_drafts_have_their_log_probabilities():
    model, tokenizer = tiny.text_model()
    generator = Generator(model, tokenizer, drafter="ngram", top_logprobs=2, max_new_tokens=60)
    truths = [result.token_ids + [0] * 9 for result in generator.generate(list("abcde"))]
    generator._llm._engine.drafter = drafter = Oracle(lambda row, place: truths[row.key % 5][place])
    for text, result in zip("abcde", generator.generate(list("abcde")), strict=True):
        assert_logprobs(model, chat_inputs(tokenizer, text), result)
    assert drafter.accepted == {"none", "some", "all"}


def test_nothing_is_computed_for_log_probabilities_that_are_off(monkeypatch):
    monkeypatch.setattr(build, "logprobs", None)
    (result,) = Generator(*tiny.text_model(), n=2, temperature=1, max_new_tokens=4).generate("a")
    assert result.status in ("ok", "truncated") and result.logprob is result.samples[1]["logprob"] is None


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"max_padded_tokens": 7}], ids=str)
def test_choices_do_not_depend_on_the_batch(settings):
    model, processor = tiny.qwen3_5()
    usual, other = (Generator(model, processor, choice=CHOICES, **own) for own in ({}, settings))
    for a, b in zip(*(one.generate(rows_for(processor)[0]) for one in (usual, other)), strict=True):
        assert list(map(math.log, a.choice_probs)) == pytest.approx(list(map(math.log, b.choice_probs)), abs=1e-3)


def test_a_choice_follows_the_template_or_the_prefix_and_stays_text():
    model, tokenizer = tiny.text_model()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"
    generator = Generator(model, tokenizer, logprobs=True)
    for settings, tokens, text in (
        ({}, " ab", "ab"),
        ({"answer_prefix": " It is "}, " ab", "It is ab"),
        ({"answer_prefix": "("}, "ab", "(ab"),
        ({"raw": True}, "ab", "ab"),
        ({"choice": ["<|im_end|>"]}, " <|im_end|>", "<|im_end|>"),
    ):
        (result,) = generator.generate("?", **{"choice": ["ab"]} | settings)
        assert "".join(result.tokens[:-1]).strip().lower() == tokens.strip()
        assert (result.generated_text, result.choice_probs) == (text, [1])


def test_a_choice_needs_room_for_itself_and_not_for_the_token_limit(engine):
    generator = Generator(*tiny.text_model(), engine=engine, choice=["a", "b" * 50])
    fits, too_long = generator.generate(["x" * 900, "x" * 980])
    assert fits.choice_probs and "the longest choice's 52" in too_long.error and too_long.choice_probs is None


def test_logits_that_are_not_finite_give_no_label(engine):
    model, tokenizer = tiny.text_model()
    model.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("#")] = torch.nan
    generator = Generator(model, tokenizer, engine=engine, logprobs=True, max_new_tokens=2)
    good, bad = generator.generate(["a", "#"], choice=["x", "y"])
    assert (good.status, bad.status, bad.generated_text) == ("empty", "error", None) and "NaN" in bad.error
    assert [generator.generate("a", choice=["x", "#"])[0].status, generator.generate("#")[0].status] == ["error"] * 2


def test_each_request_has_its_own_settings_in_one_batch(engine):
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None
    generator = Generator(model, tokenizer, engine=engine, temperature=0.5, max_new_tokens=12)
    stop = generator.generate("a", temperature=0)[0].generated_text[3]
    schema = {"enum": [[1], [2]]}
    options = [{}, {"temperature": 0}, {"temperature": 0, "stop": stop}, {"seed": 1}, {"seed": 2}, {"top_p": 0.3}]
    options += [
        {"temperature": 0, "top_logprobs": 3},
        {"temperature": 0, "top_logprobs": 1},
        {"n": 2, "logprobs": True},
    ]
    options += [{"temperature": 3, "top_k": 9}, {"temperature": 5, "min_p": 0.5, "repetition_penalty": 9}]
    options += [{"temperature": 4, "repetition_penalty": 0.1}]
    requests = [Request("a", id="same", **own) for own in options]
    requests.append(Request("a", id="same", response_format={"type": "json_schema", "json_schema": {"schema": schema}}))
    results = generator.generate(requests)
    for result, own in zip(results, [*options, {"json_schema": schema}], strict=True):
        (alone,) = generator.generate([Request("a", id="same")], **own)
        assert (result.generated_text, result.finish_reason) == (alone.generated_text, alone.finish_reason)
        assert result.logprob == pytest.approx(alone.logprob, abs=1e-3) and bool(result.samples) == ("n" in own)
        assert len((result.top_logprobs or [[]])[0]) == own.get("top_logprobs", 0)
    assert len({result.generated_text for result in results}) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "greedy decoding gives the same answer"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"stop": [""]}, "stop"),
        ({"response_format": "json"}, "must be an object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": __file__}}}, "as an object"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "nothing"}}}, "cannot be used"),
        ({"response_format": {"type": "json_schema", "schema": {"const": object()}}}, "options"),
    ],
)
def test_wrong_options_cost_only_their_request(options, message):
    bad, good = Generator(*tiny.text_model(), max_new_tokens=2).generate([Request("a", **options), "a"])
    assert bad.status == "invalid" and message in bad.error and good.completion_tokens


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choice": []}, "from 1 to 1000 answers"),
        ({"choice": list(map(str, range(1001)))}, "from 1 to 1000 answers"),
        ({"choice": ["a", "b", "a "]}, "'a' more than once"),
        ({"choice": ["a", " "]}, "must not be blank"),
        ({"choice": ["a"], "thinking": True}, "cannot be used with thinking"),
        ({"choice": ["a"], "json_schema": {}}, "cannot be used with json_schema"),
        ({"choice": ["a"], "n": 2, "temperature": 1}, "cannot be used with n"),
        ({"n": 2}, "greedy decoding"),
        ({"n": 129, "temperature": 1}, "from 1 to 128"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"ask": {"a": {"prompt": "x", "n": 2}}}, "greedy decoding"),
        ({"ask": {"a": {"prompt": "x", "choice": []}}}, "a: choice"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        JobSpec(input="a", output="b", model="c", **settings)


def test_a_table_gets_the_columns_and_its_temperature_stays_data():
    generator, frame = (
        Generator(*tiny.text_model(), max_new_tokens=3),
        pd.DataFrame({"x": ["a", None], "temperature": 99}),
    )
    ask = {"kind": {"prompt_template": "{x}", "choice": ["p", "q"]}, "more": {"prompt": "b", "n": 2, "temperature": 1}}
    table = generator.generate_table(frame, ask=ask | {"plain": "{x}"}, top_logprobs=1, progress=False)
    assert list(table["choice_probs_kind"][0]) == generator.generate("a", choice=["p", "q"])[0].choice_probs
    assert table["choice_probs"][1] is None and list(map(len, table["samples_more"])) == [2, 2]
    assert table["generated_plain"][0] == generator.generate("a")[0].generated_text and "samples" not in table


def test_tokens_keep_their_spaces_and_bytes():
    pieces = ["<unk>", "▁", "a", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.normalizer, core.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder, text = decoders.Sequence(steps), " a é €\ufffd ."
    for tokenizer in (PreTrainedTokenizerFast(tokenizer_object=core), tiny.byte_tokenizer()):
        texts = [TokenTexts(tokenizer)[token] for token in tokenizer.encode(text, add_special_tokens=False)]
        assert b"".join(map(token_bytes, texts)) == text.encode() and "bytes:\\xe2" in texts
