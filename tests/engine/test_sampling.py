import numpy as np
import pytest
import torch
import transformers

from shardgen import Generator, Request
from shardgen.engine.output import SequenceOutput
from shardgen.engine.sampling import choose
from shardgen.kernels.cpu.native import native_kernels
from shardgen.kernels.portable import Kernels
from shardgen.kernels.sampling import Filters, draw, filtered
from shardgen.types.prepared import PreparedRequest, SamplingParams
from support import tiny
from support.jobs import prompts, write_shard
from support.oracle import NEAR_TIE, chat_inputs, logits_after

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def random_logits(rows, size):
    return 2 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))


def their_filter(logits, settings):
    for name in WARPERS:
        logits = WARPERS[name](settings[name])(None, logits) if name in settings else logits
    return logits


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 9999},
        {"top_p": 0.01},
        {"top_p": 0.8},
        {"top_p": 0.99},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("temperature", [0.5, 1.7])
def test_filters_are_transformers_own(settings, temperature):
    logits, settings = random_logits(6, 2000), settings | {"temperature": temperature}
    ours, theirs = filtered(logits, Filters(**settings)), their_filter(logits, settings)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    torch.testing.assert_close(ours.softmax(-1), theirs.softmax(-1))


@pytest.mark.parametrize("varied", ["row", "position"])
def test_frequencies_match_the_filtered_distribution(varied):
    settings, count = {"temperature": 1.3, "top_k": 60, "top_p": 0.9}, 20_000
    logits = random_logits(1, 700)
    if varied == "row":
        params = SamplingParams(frozenset(), **settings)
        outputs = [
            SequenceOutput(PreparedRequest(0, [1], 1, identity=str(number), params=params)) for number in range(count)
        ]
        tokens = choose(native_kernels(torch.float32) or Kernels(), outputs, (), logits.expand(count, -1))
    else:
        tokens = draw(
            filtered(logits, Filters(**settings)).expand(count, -1), np.array([[7] * count, range(count)], np.uint64)
        )
    expected, seen = count * their_filter(logits, settings).softmax(-1)[0], tokens.bincount(minlength=700)
    kept = expected > 0
    chi_squared, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert not seen[~kept].any() and freedom > 30
    assert 0.001 < torch.special.gammaincc(freedom / 2, chi_squared / 2) < 0.999


def test_the_repetition_penalty_is_transformers_own(engine):
    model, tokenizer = tiny.text_model()
    results = Generator(
        model, tokenizer, engine=engine, repetition_penalty=1.8, max_new_tokens=15, max_padding_ratio=9
    ).generate(map(Request, prompts(3)))
    for text, result in zip(prompts(3), results, strict=True):
        inputs, count = chat_inputs(tokenizer, text), result.completion_tokens
        theirs = model.generate(**inputs, repetition_penalty=1.8, max_new_tokens=count, pad_token_id=0)
        assert result.token_ids == theirs[0, -count:].tolist()


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2), (-2, 0.5), (0.5, -2)])
def test_presence_and_frequency_penalties_follow_openais_formula(engine, presence, frequency):
    """In one batch with rows that have other penalties, and none."""
    model, tokenizer = tiny.text_model()
    model.generation_config.eos_token_id = None
    penalties = [(presence, frequency), (0, 0), (presence / 2, frequency / 2)]
    requests = [Request("aaaa bbbb", presence_penalty=p, frequency_penalty=f) for p, f in penalties]
    results = Generator(model, tokenizer, engine=engine, max_new_tokens=80).generate(requests)
    for (p, f), result in zip(penalties, results, strict=True):
        tokens = torch.tensor(result.token_ids)
        logits = logits_after(model, chat_inputs(tokenizer, "aaaa bbbb"), result.token_ids[:-1])
        drawn = torch.nn.functional.one_hot(tokens, logits.shape[1])
        counts = drawn.cumsum(0) - drawn
        logits = logits - f * counts - p * (counts > 0)
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() <= NEAR_TIE
    assert results[0].token_ids != results[1].token_ids


def test_draws_depend_only_on_the_seed_the_id_and_the_position(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", id=list("abcdef"), prompt=["same"] * 6)
    write_shard(tmp_path / "turned/b.parquet", id=list("fedcba"), prompt=["same"] * 6)

    def tokens(output, **settings):
        outcome = job(
            output=tmp_path / output, **{"temperature": 1.5, "top_p": 0.95, "seed": 3, "token_ids": True} | settings
        )
        return dict(zip(outcome.column("id"), map(tuple, outcome.column("token_ids")), strict=True))

    tokens("resumed", limit=2)
    expected = tokens("whole")
    assert len(set(expected.values())) == 6 and tokens("other seed", seed=4) != expected
    assert expected == tokens("resumed", batch_size=1) == tokens("padded", engine="padded", input=tmp_path / "turned")
    assert (
        "seed (--seed) was 3"
        in job(output=tmp_path / "whole", temperature=1.5, top_p=0.95, token_ids=True).end["error"]
    )


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("temperature", -1, "from 0 to 100"),
        ("temperature", "nan", "from 0"),
        ("top_p", 0, "above 0 and up to 1"),
        ("min_p", 1.1, "from 0 to 1"),
        ("presence_penalty", 2.1, "from -2 to 2"),
        ("top_k", 0.5, "whole number"),
        ("repetition_penalty", 0, "from 0.001"),
    ],
)
def test_values_out_of_range_are_refused(name, value, allowed):
    with pytest.raises(ValueError, match=allowed):
        Generator("unused", **{name: value})
