"""The canary's bfloat16 limits must lie between a real model's rounding noise and a faulty kernel's error."""

from dataclasses import replace

import pytest
import torch

from shardgen.engine import canary
from shardgen.kernels import checking
from shardgen.kernels.portable import Kernels
from shardgen.models.backend import Backend
from shardgen.models.decoder import CacheSize
from shardgen.models.families import build_decoder
from shardgen.models.loading import ModelName, load_model
from shardgen.prepare.warmup import SAMPLE_TEXT
from shardgen.types.prepared import PreparedRequest

pytestmark = pytest.mark.slow

FAULTS = {
    "rows mixed up": ("attend_pages", lambda sound, *arguments: sound(*arguments).roll(1, 0)),
    "a doubled scale": ("attend_pages", lambda sound, *arguments: sound(*arguments[:-1], 2 * arguments[-1])),
    "no rotation": ("rotate", lambda sound, kernels, x, *_: x),
}


class StandIn(Kernels):
    pass


@pytest.fixture(scope="module")
def real():
    """The cache has no room for the long requests, which in bfloat16 would take a CPU minutes."""
    loaded = load_model(ModelName("HuggingFaceTB/SmolLM2-135M-Instruct"), [torch.device("cpu")], torch.bfloat16)
    samples = [PreparedRequest(0, loaded.tokenizer.encode(SAMPLE_TEXT * repeats), 3) for repeats in (1, 2)]
    decoder = build_decoder(loaded.model, Backend(StandIn(), pack=False))
    decoder.allocate(CacheSize(2, (8,)))
    return canary.Canary(decoder, loaded.model, samples, 0, 1000)


def test_rounding_stays_under_half_of_each(real):
    assert 0 < real.check_operations() < checking.TOLERANCE[torch.bfloat16] / 2
    assert 0 < real.check_logits() < canary.TOLERANCE[torch.bfloat16] / 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_over_twice_each(real, monkeypatch, fault):
    name, faulty = FAULTS[fault]
    monkeypatch.setattr(StandIn, name, lambda *arguments: faulty(getattr(Kernels, name), *arguments))
    for module, check, message in ((checking, real.check_operations, name), (canary, real.check_logits, "logits")):
        monkeypatch.setitem(module.TOLERANCE, torch.bfloat16, 2 * module.TOLERANCE[torch.bfloat16])
        with pytest.raises(canary.CanaryError, match=message):
            check()


def test_in_fp8_sound_kernels_pass_and_faults_do_not(monkeypatch):
    name = ModelName("HuggingFaceTB/SmolLM2-135M-Instruct")
    loaded = load_model(name, [torch.device("cpu")], torch.float32, quantize=True, keep_fp8=True)
    request = PreparedRequest(0, loaded.tokenizer.encode(SAMPLE_TEXT), canary.OUTPUT_TOKENS)
    decoder = build_decoder(loaded.model, Backend(StandIn(), pack=False))
    decoder.allocate(CacheSize(2, (8,)))
    check = canary.Canary(decoder, loaded.model, [request, replace(request, tokens=request.tokens[1:])], 0, 1000)
    assert 0.5 * canary.allowed_noise(loaded.model, request) < check.check_logits() < 0.8 * canary.FP8_TOLERANCE
    for name, faulty in FAULTS.values():
        with monkeypatch.context() as patch, pytest.raises(canary.CanaryError, match="logits"):
            patch.setattr(StandIn, name, lambda *some, name=name, faulty=faulty: faulty(getattr(Kernels, name), *some))
            check.check_logits()
