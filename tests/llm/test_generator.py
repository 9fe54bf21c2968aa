import threading
import time
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import shardgen
from shardgen import Generator, Request
from shardgen.api.generator import StreamingGenerator
from shardgen.engine.output import SequenceOutput
from shardgen.engine.output_processor import OutputProcessor
from shardgen.errors import JobError
from shardgen.llm import prefetch
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.llm import LLM, RuntimeHooks
from shardgen.llm.prefetch import Prefetcher, WindowSize
from shardgen.media.budget import BYTES_PER_PIXEL
from shardgen.models.loading import LoadedModel
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import Submission
from support import tiny
from support.jobs import Events, prompts
from support.media import picture
from support.oracle import chat_inputs
from support.preparing import generation_request

pytestmark = pytest.mark.usefixtures("windows_fill")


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
        Generator(model, tokenizer).generate([7])


def test_an_interrupted_call_leaves_nothing_behind(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    generator = Generator(*tiny.text_model(), engine=engine, batch_size=2, max_new_tokens=9)
    expected = generator.generate([Request("a")])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputProcessor, "__call__", interrupt)
        generator.generate(map(Request, prompts(900)))
    assert generator.generate([Request("a")]) == expected
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("prefetch", "prepare"))]


@pytest.mark.parametrize(("rows", "size", "held"), [(10, 10**9, 0), (10**9, 400, 0), (10**9, 10_000, 960)])
def test_the_prefetcher_reads_only_one_window_ahead(rows, size, held):
    read = []

    def endless():
        while True:
            read.append(len(read))
            yield Submission(read[-1], [PICTURE if len(read) % 2 else TEXT], held)

    with prefetcher_of(endless(), one_token, rows, size) as prefetcher:
        windows = [prefetcher.take(timeout=60) for _ in range(3)]
        time.sleep(0.2)  # time in which to run ahead, if it could
        assert len(read) <= 4 * 10 + 2 * prefetcher._threads + 1
    assert [key for window in windows for key, _ in window] == list(range(30))


TEXT, PICTURE = generation_request(Request("a")), generation_request(Request("a", image=b"a picture"))


def one_token(submission, row):
    return [PreparedRequest(submission.key, [1], 1)]


@contextmanager
def prefetcher_of(submissions, prepare, rows=256, size=10**9, decode_bytes=10**9):
    def feed():
        with suppress(JobError):
            for submission in submissions:
                prefetcher.submit(submission)
            prefetcher.flush()

    access = SimpleNamespace(stores=Stores(), links=lambda requests: [])
    prefetcher, feeder = (
        Prefetcher(access, prepare, WindowSize(rows, size, decode_bytes), InFlightRows()),
        threading.Thread(target=feed),
    )
    with closing(prefetcher):
        feeder.start()
        yield prefetcher
    feeder.join()


def test_an_idle_engine_gets_the_rows_behind_a_slow_one(monkeypatch):
    monkeypatch.setattr(prefetch, "FILLING_S", 0.05)
    monkeypatch.setattr(prefetch, "usable_cores", lambda: 2)
    others_came, keys = threading.Event(), []

    def prepare(submission, row):
        assert submission.key or others_came.wait(60)
        return one_token(submission, row)

    with prefetcher_of((Submission(n, [PICTURE]) for n in range(50)), prepare) as prefetcher:
        while len(keys) < 50:
            keys += [key for key, _ in prefetcher.take(0.01)]
            if len(keys) == 49:
                others_came.set()
    assert sorted(keys[:49]) == list(range(1, 50)) and keys[49] == 0


def test_large_pictures_share_one_budget_and_never_wait_for_each_other(monkeypatch):
    """Each row has two pictures, of which the budget holds three."""
    monkeypatch.setattr(prefetch, "usable_cores", lambda: 8)
    pixels, held, peaks = 10**7, {}, []

    def prepare(submission, row):
        key = submission.key
        for count in (1, 2):
            row.reserve(count * pixels)
            held[key] = count
            peaks.append(sum(held.copy().values()))
            time.sleep(0.002)
        del held[key]
        return one_token(submission, row)

    submissions, done = (Submission(n, [PICTURE]) for n in range(40)), 0
    with prefetcher_of(submissions, prepare, decode_bytes=3 * pixels * BYTES_PER_PIXEL) as prefetcher:
        while done < 40:
            done += len(prefetcher.take(60))
    assert done == 40 and 2 < max(peaks) <= 3 + 2


def test_warm_up_leaves_no_row_in_flight(engine):
    hooks = RuntimeHooks()
    LLM(LoadedModel(*tiny.text_model()), GeneratorSettings(engine=engine), [TEXT.params], Events(), hooks)
    assert hooks.in_flight.keys() == ([], [])


def test_a_failed_warm_up_leaves_the_callers_model_and_thread_as_they_were(engine):
    model, tokenizer = tiny.text_model()
    config, model.lm_head.weight.data[0, 0] = model.generation_config, torch.nan
    with pytest.raises(JobError, match="NaN") as failure:  # which keeps the engine alive
        Generator(model, tokenizer, engine=engine)
    assert failure.value and model.generation_config is config and not torch.is_inference_mode_enabled()


def test_a_streamed_request_that_fails_ends_with_its_failure(engine, llama_folder, monkeypatch):
    def add(output, token):
        monkeypatch.setattr(torch, "embedding", None)
        return real(output, token)

    generator, real = StreamingGenerator(llama_folder, engine=engine, max_new_tokens=9), SequenceOutput.add
    monkeypatch.setattr(SequenceOutput, "add", add)
    texts = []
    assert generator.answer(Request("a"), on_text=texts.append).verdict.status == "error" and texts
