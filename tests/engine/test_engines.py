"""What both engines promise, on tiny real models and against transformers' own one-row output."""

import logging

import pytest
import torch
import transformers

from shardgen import Generator, Request
from shardgen.models.paged import PagedDecoder
from shardgen.models.vision.base import PATCHES_AT_ONCE
from support import tiny
from support.families import FAMILIES
from support.jobs import prompts, write_shard
from support.media import noise_clip, picture
from support.oracle import assert_greedy, chat_inputs

pytestmark = pytest.mark.usefixtures("windows_fill")

END_TOKENS = {258, *tiny.EXTRA_END_TOKENS}


def answer_and_check(model, tokenizer, count=14, **settings):
    texts, limits = prompts(count), [5 + 11 * (number % 5) for number in range(count)]
    requests = [Request(text, max_new_tokens=limit) for text, limit in zip(texts, limits, strict=True)]
    results = Generator(model, tokenizer, **settings).generate(requests)
    for text, limit, result in zip(texts, limits, results, strict=True):
        tokens = result.token_ids
        assert_greedy(model, chat_inputs(tokenizer, text), tokens)
        assert not END_TOKENS & set(tokens[:-1]) and result.completion_tokens == len(tokens) <= limit
        if tokens[-1] in END_TOKENS:
            assert result.status in ("ok", "empty") and result.finish_reason == "eos"
        else:
            assert (result.status, result.finish_reason, len(tokens)) == ("truncated", "length", limit)
    return results


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 3, "max_padding_ratio": 10},
        {"max_padded_tokens": 1},
        {"padding_multiple": 32, "pad_batch_power2": True},
        {"minimum_width": 128, "fixed_batch_size": 5},
    ],
    ids=str,
)
def test_rows_get_their_own_greedy_tokens_and_ending(engine, settings):
    results = answer_and_check(*tiny.text_model(), engine=engine, **settings)
    assert {"ok", "truncated"} <= {result.status for result in results}


def test_a_models_sampling_defaults_do_not_leak(engine):
    model, tokenizer = tiny.text_model()
    own = model.generation_config
    own.do_sample, own.temperature, own.repetition_penalty, own.num_beams = True, 5.0, 3.0, 2
    own.min_new_tokens, own.no_repeat_ngram_size, own.suppress_tokens = 30, 1, list(range(100))
    answer_and_check(model, tokenizer, engine=engine)
    assert model.generation_config is own and own.repetition_penalty == 3.0


def test_padded_rows_never_run_past_a_learned_position_table():
    model, tokenizer = tiny.text_model("gpt2", max_position_embeddings=100)
    requests = [Request("a" * 70, max_new_tokens=2), Request("b" * 10, max_new_tokens=60)]
    model.generation_config.eos_token_id = None
    results = Generator(model, tokenizer, max_padding_ratio=10).generate(requests)
    assert [result.completion_tokens for result in results] == [2, 60]
    assert_greedy(model, chat_inputs(tokenizer, "b" * 10), results[1].token_ids)


def mixed_requests():
    return [
        Request("one", image=picture(1)),
        Request("one", image=picture(2)),
        Request("text alone"),
        Request("two", images=[picture(3), picture(4, (20, 60))]),
        Request("a clip", video=noise_clip()),
        Request("another clip", video=noise_clip(50, frames=30)),
        Request("a still", video=noise_clip(frames=1)),
    ]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3.5", "qwen3.5 moe", "gemma4 E2B", "gemma4 26B"])
def test_text_images_and_video_in_one_call_match_one_row_at_a_time(engine, family, tmp_path):
    model, processor = FAMILIES[family]()
    requests = mixed_requests()
    settings = {
        "engine": engine,
        "max_new_tokens": 12,
        "pad_batch_power2": True,
        "max_padding_ratio": 9,
        "device": "cpu",
    }
    together = Generator(tiny.save(tmp_path, model, processor), **settings).generate(requests)
    assert all(result.token_ids for result in together)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)  # in some releases it resamples differently
    assert together == Generator(model, processor, engine="padded", max_new_tokens=12, batch_size=1).generate(requests)
    assert together[0].token_ids != together[1].token_ids
    assert_greedy(model, chat_inputs(processor, "two", requests[3].images), together[3].token_ids)


def test_the_vision_encoder_is_halved_too(engine, monkeypatch, caplog):
    model, processor = tiny.smolvlm()
    monkeypatch.setitem(PATCHES_AT_ONCE, "cpu", 10_000)
    generator = Generator(model, processor, engine=engine, max_new_tokens=5, max_padding_ratio=5)
    requests = [Request("go", image=picture(seed)) for seed in range(5)] + [
        Request("go", images=[picture(8), picture(9)])
    ]
    expected = generator.generate(requests)

    def small_memory(_, arguments):
        if len(arguments[0]) > 5:  # one picture's tiles
            raise torch.OutOfMemoryError("injected")

    model.model.connector.register_forward_pre_hook(small_memory)
    with caplog.at_level(logging.WARNING, "shardgen"):
        results = generator.generate(requests)
    assert results[:5] == expected[:5] and results[5].status == "oom" and results[5].generated_text is None
    assert "oom_split" in caplog.text


@pytest.fixture
def inject(monkeypatch):
    """Has `fault` see the rows of tokens that either engine gives the model."""

    def install(fault):
        forward, step = transformers.LlamaModel.forward, PagedDecoder.forward

        def padded(self, input_ids, **inputs):
            fault(input_ids.tolist())
            return forward(self, input_ids, **inputs)

        def continuous(self, inputs):
            fault(
                [chunk.tokens for chunk in inputs.chunks] + [[]] * (len(inputs.decodes.slots) if inputs.decodes else 0)
            )
            return step(self, inputs)

        monkeypatch.setattr(transformers.LlamaModel, "forward", padded)
        monkeypatch.setattr(PagedDecoder, "forward", continuous)

    return install


def test_a_job_survives_oom_and_a_bad_row_with_the_same_answers(engine, job, tmp_path, inject):
    write_shard(tmp_path / "in/a.parquet", prompt=[*prompts(20), "!!!", "###"])
    settings = {"engine": engine, "max_padding_ratio": 10, "fixed_batch_size": 16}
    expected = job(output=tmp_path / "calm", **settings).column("generated_text")
    huge, broken = tiny.byte_tokenizer().convert_tokens_to_ids(["!", "#"])

    def fault(rows):
        if len(rows) > 3 or any(row.count(huge) == 3 for row in rows):
            raise torch.OutOfMemoryError("injected")
        if any(row.count(broken) == 3 for row in rows):
            raise IndexError("injected")

    inject(fault)
    outcome = job(**settings)
    assert outcome.code == 0 and outcome.column("generated_text") == [*expected[:20], None, None]
    assert outcome.column("status")[20:] == ["oom", "error"] and "IndexError" in outcome.column("error")[21]
    assert outcome.events.named("oom_split")[0]["batch_size"] > 3
    assert all(event["padded_batch_size"] == event["batch_size"] for event in outcome.events.named("generation_end"))


def test_a_broken_cuda_context_exits_1_and_condemns_no_row(engine, job, tmp_path, inject):
    def fault(rows):
        if len(rows) > 1:
            raise RuntimeError("CUDA error: device-side assert triggered")

    inject(fault)
    write_shard(tmp_path / "in/a.parquet", prompt=["a", "b"])
    outcome = job(engine=engine)
    assert outcome.code == 1 and "CUDA context" in outcome.end["error"]
    assert not outcome.events.named("row_failed") and not list(outcome.output.glob("*.parquet"))


def test_nan_logits_fail_their_row_and_spoil_no_later_one(engine):
    model, tokenizer = tiny.text_model()
    expected = Generator(model, tokenizer, max_new_tokens=3).generate([Request("a"), Request("b")])
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("#")] = torch.nan
    generator = Generator(model, tokenizer, engine=engine, max_new_tokens=3, batch_size=2, max_padding_ratio=9)
    bad, *good = generator.generate([Request("#" * 80), Request("a"), Request("b")])
    assert bad.status == "error" and "NaN" in bad.error and good == expected
