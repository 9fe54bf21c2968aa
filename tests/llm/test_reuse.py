"""Work that rows share is done once, and changes no answer."""

import io
from importlib import import_module

import pytest
from PIL import Image

from shardgen import Generator, Request
from shardgen.caches import Cache
from shardgen.inputs.rows import row_of
from shardgen.llm import llm
from shardgen.media import decoded
from shardgen.media.opening import MediaPolicy
from shardgen.models.loading import LoadedModel
from shardgen.models.paged import PagedDecoder
from shardgen.models.vision import base, smolvlm
from shardgen.programs import ordering
from support import tiny
from support.jobs import write_shard
from support.media import encoded, noise_clip, picture
from support.preparing import load_image

pytestmark = pytest.mark.usefixtures("windows_fill")


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **more: calls.append(arguments) or real(*arguments, **more))
    return calls


@pytest.mark.parametrize("kind", ["image", "video"])
def test_media_is_decoded_and_encoded_once_however_far_apart_its_rows_are(
    job, tmp_path, smolvlm_folder, monkeypatch, kind
):
    media = [encoded(picture(seed)) if kind == "image" else noise_clip(50 * seed, 10) for seed in range(12)]
    questions = [f"{'Look closely. ' * 8}{letter}" for letter in "abc" for _ in media]
    write_shard(tmp_path / "in/a.parquet", prompt=questions, **{kind: media * 3})
    settings = {
        "model": smolvlm_folder,
        "batch_size": 1,
        "processor_option": {"do_image_splitting": False} if kind == "image" else {},
    }
    expected = job(output=tmp_path / "padded", engine="padded", **settings).table
    # Neither a window nor a cache reaches from one question about a picture to the next.
    monkeypatch.setattr(llm, "MIN_WINDOW_ROWS", 8)
    monkeypatch.setattr(decoded, "KEPT_BYTES", 5 * (48 * 40 * 4 + decoded.ENTRY_BYTES))
    monkeypatch.setitem(base.ENCODED_BYTES, "cpu", 5 * 4 * 64 * 4)
    decodings, encodings = (
        counted(monkeypatch, import_module(f"shardgen.media.{kind}"), f"load_{kind}"),
        counted(monkeypatch, smolvlm.SmolVLMVision, "encode"),
    )
    outcome = job(**settings)
    assert outcome.table == expected and outcome.end["reused_images"] == 24
    # Of each picture's three prompts, two are computed only from their last letter on.
    assert outcome.end["reused_prompt_tokens"] > outcome.end["prompt_tokens"] / 2
    assert sum(call[0].data in media for call in decodings) == sum(len(call[1]) for call in encodings) == 12


def test_identical_greedy_requests_are_answered_once(engine, job, tmp_path, smolvlm_folder, monkeypatch):
    monkeypatch.setattr(llm, "MIN_WINDOW_ROWS", 8)
    images, limits = [encoded(picture(1)), encoded(picture(1), "BMP"), encoded(picture(2)), None, None], [6, 6, 6, 6, 5]
    write_shard(tmp_path / "in/a.parquet", prompt=["same"] * 20, image=images * 4, max_new_tokens=limits * 4)
    outcome = job(model=smolvlm_folder, engine=engine, batch_size=1, token_ids=True)
    tokens = outcome.column("token_ids")
    assert tokens == tokens[:5] * 4 and tokens[0] == tokens[1] != tokens[2]
    assert (outcome.end["reused_answers"], len(outcome.events.named("generation_end"))) == (16, 4)
    assert not job(model=smolvlm_folder, engine=engine, temperature=1, output=tmp_path / "sampled").end[
        "reused_answers"
    ]


def test_events_count_the_prompt_tokens_that_were_not_computed(job, tmp_path):
    write_shard(tmp_path / "in/a.parquet", prompt=list("abcde"))
    shared = len(f"sSsystem\n{'x' * 100}E\nSuser\n")
    assert job(system="x" * 100).end["reused_prompt_tokens"] == 4 * shared


def test_a_file_that_changes_between_two_calls_is_read_again(tmp_path):
    generator, answers = Generator(*tiny.smolvlm(), max_new_tokens=6), []
    for seed in (1, 2):
        picture(seed).save(tmp_path / "a.png")
        answers += generator.generate([Request("hi", image=str(tmp_path / "a.png"))])
    assert answers[0] != answers[1]


def test_caches_and_reordering_keep_to_their_bytes(monkeypatch):
    cache = Cache(10)
    for key, size in [("a", 4), ("b", 4), ("huge", 11), ("c", 4)]:
        cache.get("a"), cache.put(key, key, size)
    assert [cache.get(key) for key in ("a", "b", "huge", "c")] == ["a", None, None, "c"]
    monkeypatch.setattr(ordering, "HELD_BYTES", 50_000)
    read = []
    items = (read.append(n) or row_of(n, {"image": bytes([n]) * 10_000}) for n in range(99))
    assert next(ordering.by_media(items)).key == 0 and len(read) == 5


def test_one_picture_under_many_names_is_held_once():
    rows = (row_of(n, {"image": {"bytes": bytes(10_000), "path": f"{n}"}}) for n in range(9))
    assert len({id(row.media[0].data) for row in ordering.by_media(rows)}) == 1


def test_a_kept_picture_has_none_of_its_files_metadata():
    picture(1).save(file := io.BytesIO(), "JPEG", icc_profile=bytes(100_000))
    image = load_image(file.getvalue(), MediaPolicy(None))
    assert type(image) is Image.Image and not image.info


def test_repeats_of_a_running_row_do_not_read_the_input_far_ahead(monkeypatch):
    monkeypatch.setattr(llm, "MIN_WINDOW_ROWS", 8)
    read, results = [], []
    items = (read.append(n) or row_of(n, {"prompt": "same"}) for n in range(400))
    monkeypatch.setattr(LoadedModel, "end_tokens", frozenset())
    generator = Generator(*tiny.smolvlm(), batch_size=1, max_new_tokens=150)
    results += (
        (len(read), one.answers[""].samples[0].token_ids) for one in generator._answer(items, generator._settings)
    )
    assert len(results) == 400 and len(results[0][1]) == 150 and results[0][0] < 200
    first, second = generator.generate(["same"] * 2, max_new_tokens=2)
    assert first.token_ids == second.token_ids and first.token_ids is not second.token_ids


def test_running_rows_with_one_picture_hold_its_embeddings_once(monkeypatch):
    generator, started = Generator(*tiny.qwen3_5(), max_new_tokens=2), counted(monkeypatch, PagedDecoder, "forward")
    generator.generate(Request(text, image=picture(seed)) for text in "abc" for seed in (1, 2))
    chunks = [chunk for _, step in started for chunk in step.chunks if chunk.media]
    assert len(chunks) >= 6 and len({chunk.media.embeddings.data_ptr() for chunk in chunks}) == 2
