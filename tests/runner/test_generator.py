import threading

import numpy as np
import pytest
from PIL import Image

import shardgen
from shardgen import Generator, Request
from shardgen.engine.verdicts import OutputProcessor
from shardgen.records import Prepared
from shardgen.runner.feed import Feed, Item
from support import tiny
from support.jobs import prompts
from support.media import picture
from support.oracle import chat_inputs


def test_the_public_names():
    assert [getattr(shardgen, name).__name__ for name in shardgen.__all__] == shardgen.__all__
    assert shardgen.__all__ == ["Generator", "JobSpec", "Request", "Result", "run_job"]


def test_results_come_in_order_with_their_ids(llama_folder):
    requests = [Request("a", id=7), Request("", id="bad"), Request("a longer prompt")]
    by_name = Generator(llama_folder, max_new_tokens=4, device="cpu")
    results = by_name.generate(requests)
    assert [result.id for result in results] == [7, "bad", None] and results[1].status == "invalid"
    assert results == Generator(*tiny.text_model(), max_new_tokens=4).generate(requests)
    assert by_name.generate([]) == [] and by_name.engine == "continuous"


def test_ready_tensors_give_the_same_answer(engine):
    model, processor = tiny.smolvlm()
    generator = Generator(model, processor, engine=engine, max_new_tokens=8)
    ready = Request.from_tensors(chat_inputs(processor, "hi", [picture()]))
    ids = chat_inputs(processor, "hi")["input_ids"][0].tolist()
    padded = Request.from_tensors({"input_ids": [[0, 0, *ids]], "attention_mask": [[0, 0] + [1] * len(ids)]})
    assert generator.generate([ready, padded]) == generator.generate([Request("hi", image=picture()), Request("hi")])


def test_requests_may_share_one_unread_picture(smolvlm_folder, tmp_path):
    picture(size=(900, 900)).save(tmp_path / "a.png")
    generator = Generator(smolvlm_folder, max_new_tokens=np.int64(3))
    expected = generator.generate([Request("hi", image=tmp_path / "a.png")])
    with Image.open(tmp_path / "a.png") as shared:
        assert generator.generate([Request("hi", image=shared, max_new_tokens=np.int64(3))] * 6) == expected * 6


def test_misuse_is_named(llama_folder):
    model, tokenizer = tiny.text_model()
    for arguments, settings, message in [
        ([model], {}, "together with its processor"),
        ([model, tokenizer], {"dtype": "float16"}, "already loaded"),
        ([llama_folder], {"fps": 2}, "takes no video"),
        ([llama_folder], {"batchsize": 2}, "did you mean batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            Generator(*arguments, **settings)
    with pytest.raises(TypeError, match="Request objects"):
        Generator(model, tokenizer).generate(["text"])


def test_an_interrupted_call_leaves_nothing_behind(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    generator = Generator(*tiny.text_model(), engine=engine, batch_size=2, max_new_tokens=9)
    expected = generator.generate([Request("a")])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputProcessor, "__call__", interrupt)
        generator.generate(map(Request, prompts(900)))
    assert generator.generate([Request("a")]) == expected
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("feed", "prepare"))]


@pytest.mark.parametrize(("rows", "size", "held"), [(10, 10**9, 0), (10**9, 400, 0), (10**9, 10_000, 960)])
def test_the_feed_reads_only_one_window_ahead(rows, size, held):
    read = []

    def endless():
        while True:
            read.append(len(read))
            yield Item(read[-1], Request("a", image=b"picture" if len(read) % 2 else None), held)

    feed = Feed(endless(), lambda key, request: Prepared(key, [key], 1), rows, size, threads=2)
    windows = [feed.take(timeout=60) for _ in range(3)]
    feed._reader.join(0.2)  # time in which to run ahead, if it could
    assert len(read) <= 4 * 10 + 4
    feed.close()
    assert [request.key for window in windows for request in window.requests] == list(range(30))
