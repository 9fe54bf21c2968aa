import random
import statistics
from types import SimpleNamespace

import pytest
import safetensors.torch

from shardgen import Generator, Request
from shardgen.engine import ngram
from shardgen.engine.continuous import ContinuousEngine
from shardgen.engine.pacing import StepCost
from support import tiny
from support.jobs import prompts, write_shard
from support.media import picture

pytestmark = pytest.mark.usefixtures("windows_fill", "the_device_lags")

SAMPLED = {"temperature": 0.9, "top_k": 40, "repetition_penalty": 1.2}
PENALISED = {"presence_penalty": 0.5, "frequency_penalty": -0.3}  # which makes drafts repeat their tokens


@pytest.fixture
def accepted(monkeypatch):
    """Has every guess sent, and notes for each step how much of each row's draft was accepted."""
    steps, learn = [], ContinuousEngine._learn

    def noting(self, step, runs, seconds):
        lengths = [(len(draft), len(run) - 1) for draft, run in zip(step.drafts, runs, strict=False) if draft]
        steps.append({"all" if got == sent else "some" if got else "none" for sent, got in lengths})
        learn(self, step, runs, seconds)

    monkeypatch.setattr(StepCost, "best_count", lambda self, rows, chances, *_: len(chances))
    monkeypatch.setattr(StepCost, "min_chance", lambda *_: 0)
    monkeypatch.setattr(ContinuousEngine, "_learn", noting)
    return steps


def finished(tokens, prompt_length):
    return SimpleNamespace(tokens=lambda start: tokens[start:], prompt=tokens[:prompt_length])


def requests_for(processor):
    image = picture() if hasattr(processor, "tokenizer") else None
    return [
        Request(text, id=n, image=None if n else image, max_new_tokens=25 + 4 * n) for n, text in enumerate(prompts(5))
    ]


@pytest.mark.parametrize("settings", [{}, SAMPLED, PENALISED], ids=["greedy", "sampled", "penalised"])
@pytest.mark.parametrize("make", [tiny.text_model, tiny.qwen3_5, tiny.gemma4])
def test_ngram_changes_no_token(make, settings, accepted):
    model, processor = make()
    model.generation_config.eos_token_id = None
    requests = requests_for(processor)
    expected = Generator(model, processor, engine="padded", **settings).generate(requests)
    generator = Generator(model, processor, drafter="ngram", batch_size=4, **settings)
    for result in expected:  # as if the job had given nearly the same answers before
        tokens = [token ^ (place % (11 + result.id) == 10) for place, token in enumerate(result.token_ids)]
        generator._llm._engine.drafter.retire(finished(tokens, 1))
    assert generator.generate(requests) == expected
    assert set().union(*accepted) == {"none", "some", "all"} and max(map(len, accepted)) > 1


@pytest.mark.parametrize("settings", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_the_assistant_changes_no_token(settings, accepted, tmp_path, monkeypatch):
    model, processor = tiny.gemma4()
    model.generation_config.eos_token_id = None
    tiny.gemma4_assistant(model, centroids=bool(settings)).save_pretrained(tmp_path)
    requests, rng = requests_for(processor), random.Random(0)
    expected = Generator(model, processor, engine="padded", **settings).generate(requests)
    generator = Generator(model, processor, drafter=tmp_path, draft_tokens=3, **settings)
    engine, by_length = generator._llm._engine, {result.prompt_tokens: result.token_ids for result in expected}

    def partly_right(decodes, depth):
        """A random assistant is never right, so the start of each draft is put right."""
        rows = {own.slot: row for row, own in engine.scheduler.running.items()}
        drafts = engine.decoder.draft(decodes, depth)
        for slot, own in zip(decodes.slots, drafts, strict=True):
            row = rows[slot]
            right = by_length[len(row.prompt)][len(row.output.tokens) :][: rng.randint(0, depth)]
            own[: len(right)] = right
        return drafts

    monkeypatch.setattr(engine.drafter, "_draft", partly_right)
    assert generator.generate(requests) == expected
    assert set().union(*accepted) == {"none", "some", "all"} and max(map(len, accepted)) > 1


@pytest.mark.parametrize(("own", "expected"), [(None, 6), (4, 4)])
def test_the_draft_length_is_the_assistants_own_or_six(own, expected, tmp_path):
    model, processor = tiny.gemma4()
    assistant = tiny.gemma4_assistant(model)
    assistant.generation_config.num_assistant_tokens = own
    assistant.save_pretrained(tmp_path)
    assert Generator(model, processor, drafter=tmp_path)._llm.built.facts["draft_tokens"] == expected


@pytest.mark.usefixtures("accepted")  # or measured step times would decide whether anything is drafted
def test_a_job_counts_its_drafts_and_may_change_its_drafter(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=["same"] * 6)
    assert job(limit=1, temperature=0.01).end["drafted_tokens"] == 0
    end = job(drafter="ngram", batch_size=1, temperature=0.01).end
    assert 0 < end["accepted_tokens"] <= end["drafted_tokens"] and end["rows_generated"] == 5


def test_an_unsuitable_assistant_is_refused_with_the_cause(tmp_path, llama_folder):
    model, processor = tiny.gemma4()
    all_full = tiny.gemma4("31B", layer_types=["full_attention"] * 4)[0]
    for number, (target, changes, message) in enumerate(
        [
            (model, {"backbone_hidden_size": 32}, "backbone width of 32"),
            (model, {"text": {"vocab_size": 300}}, "vocabulary has 300"),
            (model, {"text": {"head_dim": 8}}, "heads do not fit"),
            (all_full, {}, "no donor layer of type sliding_attention"),
            (tiny.qwen3_5()[0], {}, "drafts for Gemma 4"),
            (model, {}, "lacks 1 of its weights, such as pre_projection"),
        ]
    ):
        tiny.gemma4_assistant(model, **changes).save_pretrained(folder := tmp_path / str(number))
        if "lacks" in message:
            weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
            del weights["pre_projection.weight"]
            safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError, match=message):
            Generator(target, processor, drafter=folder)
    with pytest.raises(ValueError, match="it is a llama"):
        Generator(model, processor, drafter=llama_folder)


def test_drafts_shrink_to_none_as_the_batch_grows():
    def drafted(rows, chance):
        cost, rng, depths = StepCost(200), random.Random(0), []
        for _ in range(300):
            count = rows * cost.best_count(rows, [chance**depth for depth in range(1, 7)], rows)
            cost.record(rows, count, (20 + rows + count) * rng.uniform(0.95, 1.05))
            depths.append(count // rows)
        return statistics.median(depths[100:])

    assert [drafted(rows, 0.8) for rows in (1, 16, 256)] == [6, pytest.approx(2, abs=1), 0] and not drafted(8, 0.1)


def test_the_memory_of_earlier_answers_is_bounded(monkeypatch):
    monkeypatch.setattr(ngram, "MAX_CONTEXTS", 100)
    drafter, rng = ngram.NgramDrafter(4, StepCost(16)), random.Random(0)
    for _ in range(50):
        drafter.retire(finished(rng.choices(range(250_000), k=300), 9))
    assert 100 <= len(drafter._recent) + len(drafter._older) <= 202
