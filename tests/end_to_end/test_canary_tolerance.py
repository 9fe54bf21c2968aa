"""The canary's bfloat16 tolerance must lie between a real model's rounding noise and a faulty kernel's error."""

from copy import copy
from dataclasses import replace

import pytest
import torch

from shardgen.engine.canary import TOLERANCE, CanaryError, check_decoder
from shardgen.engine.sizing import CacheSize
from shardgen.kernels.portable import Kernels
from shardgen.models.families import build_decoder
from shardgen.models.loading import ModelName, load_model
from shardgen.prepare.trials import SAMPLE_TEXT
from shardgen.records import Prepared


def short_sighted(sound, kernels, q, k, v, kv, batch, scale):
    kv = copy(kv)
    kv.window = 32
    return sound(kernels, q, k, v, kv, replace(batch, past_starts={32: batch.past_starts[None]}), scale)


FAULTS = {
    "rows mixed up": ("attend_newest", lambda sound, *arguments: sound(*arguments).roll(1, 0)),
    "a doubled scale": ("attend_newest", lambda sound, *arguments: sound(*arguments[:-1], 2 * arguments[-1])),
    "no rotation": ("rotate", lambda sound, kernels, x, *_: x),
    "only the last page": ("attend_prompts", short_sighted),
}


@pytest.fixture(scope="module")
def canary():
    loaded = load_model(ModelName("HuggingFaceTB/SmolLM2-135M-Instruct"), [torch.device("cpu")], torch.bfloat16)
    samples = [Prepared(0, loaded.tokenizer.encode(SAMPLE_TEXT * repeats), 3) for repeats in (1, 3)]
    decoder, size = build_decoder(loaded.model), CacheSize(2, (8,))
    decoder.allocate(size.pages, size.rows)
    return lambda: check_decoder(decoder, size, loaded.model, samples)


def test_rounding_stays_under_half_of_it(canary):
    assert 0 < canary() < TOLERANCE[torch.bfloat16] / 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_over_twice_it(canary, monkeypatch, fault):
    name, faulty = FAULTS[fault]
    sound = getattr(Kernels, name)
    monkeypatch.setattr(Kernels, name, lambda *arguments: faulty(sound, *arguments))
    monkeypatch.setitem(TOLERANCE, torch.bfloat16, 2 * TOLERANCE[torch.bfloat16])
    with pytest.raises(CanaryError):
        canary()
