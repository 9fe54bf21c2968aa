"""The helper processes that prepare media beside a GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardgen import Request
from shardgen.errors import JobError
from shardgen.fetch.links import Body, Link
from shardgen.llm.in_flight import InFlightRows
from shardgen.llm.media_processes import HelperConfig, MediaProcesses
from shardgen.media.opening import NOTHING_READY, RowMedia
from shardgen.models.loading import LoadedModel
from shardgen.prepare.preparer import ModelInputs, Preparer
from shardgen.programs.precedence import resolve
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from support import faults, tiny
from support.jobs import Events
from support.media import encoded, noise_clip, picture
from support.preparing import generation_request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they are for GPUs, and use Linux's shared memory")


def test_they_prepare_what_a_thread_does_outlive_a_deadly_row_and_end_with_the_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", faults.environment(tmp_path, "decoder segfault")["PYTHONPATH"])
    model, processor = tiny.qwen3_5()
    inputs, events = ModelInputs.of(LoadedModel(model.bfloat16(), processor)), Events()
    settings = GeneratorSettings(max_new_tokens=9, temperature=1)
    before = set(psutil.Process().children(recursive=True))
    (
        processes := MediaProcesses(
            HelperConfig(inputs, settings, resolve(settings), 0.3), False, events, InFlightRows()
        )
    ).wait_until_ready()

    def outcome(request, row=NOTHING_READY, by=processes):
        return by.outcomes([generation_request(request, max_new_tokens=9)], row)[0]

    picture(7).save(tmp_path / "a.png")
    requests = [
        *(Request("look <|im_end|>", id=seed, image=encoded(picture(seed, (40 + 30 * seed, 60)))) for seed in range(6)),
        Request("a path", image="a.png", folder=tmp_path),
        Request("a clip", video=noise_clip()),
        Request("broken", image=b"no picture"),
    ]
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(outcome, requests))
    in_a_thread = Preparer(inputs, settings, Stores())
    for request, ours in zip(requests[:-1], outcomes, strict=False):
        theirs = outcome(request, by=in_a_thread)
        assert (ours.tokens, ours.visuals) == (theirs.tokens, 1)
        torch.testing.assert_close((ours.media, ours.per_token), (theirs.media, theirs.per_token), atol=0, rtol=0)
    assert outcomes[-1] == outcome(requests[-1], by=in_a_thread)

    deadly = outcome(Request("look", image=encoded(picture(0, faults.POISON_SIZE))))
    assert deadly.status == "error" and "died twice" in deadly.message
    assert outcome(requests[0]).tokens == outcomes[0].tokens

    link, reserved = Link("http://127.0.0.1:1/a.png", "image", is_own=True), []
    row = RowMedia({link: Body(encoded(picture(0, (1200, 1000))))}, reserved.append)
    assert outcome(Request("look", image="a.png", folder="http://127.0.0.1:1"), row).media
    assert set(reserved) == {1200 * 1000}
    with pytest.raises(JobError, match=r"127\.0\.0\.1:1"):  # a store that is down is the job's fault, not the row's
        outcome(Request("look", image="a.png", folder="ftp://127.0.0.1:1/photos"))
    assert events.named("store_retry")

    started = set(psutil.Process().children(recursive=True)) - before
    processes.close()
    assert len(started) > 1
    _, alive = psutil.wait_procs(started, timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
