"""Whole decoders on the Triton kernels, decoding through graphs, against transformers' own logits."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from shardgen.engine import canary
from shardgen.engine.canary import TOLERANCE, logit_errors
from shardgen.kernels.autotune import measuring
from shardgen.kernels.autotune.trials import Random
from shardgen.kernels.gpu import paged
from shardgen.kernels.gpu.fused import FusedKernels
from shardgen.kernels.sampling import Filters
from shardgen.kernels.step import CacheUpdate, Chunk, Decodes, Step, TableWrite
from shardgen.models import trials
from shardgen.models.backend import Backend
from shardgen.models.checkpoint import Fp8Scheme
from shardgen.models.decoder import CacheSize
from shardgen.models.families import build_decoder
from shardgen.models.fp8_loading import quantize_model
from shardgen.models.mtp import MtpHead
from shardgen.types.prepared import PreparedRequest
from support import mtp, tiny
from support.families import (
    FAMILIES,
    Oracle,
    largest_difference,
    mixed_rows,
    pairs_with_oracle,
    run_engine,
    sharing_rows,
)
from support.gpu import DEVICE, DTYPE, ON_GPU, capture, needs_gpu, round_to_fp8_as_a_gpu_does
from support.oracle import logits_after

pytestmark = pytest.mark.slow


def fused_decoder(family):
    model, processor = FAMILIES[family]()
    model.to(DEVICE, DTYPE)
    # fla is left out: it would spend minutes tuning for these tiny shapes, and has its own test at real ones.
    return model, processor, build_decoder(model, Backend(FusedKernels(delta_rule=False), pack=False))


@pytest.mark.parametrize(
    "family", ["mistral", "qwen3.5 moe", "qwen3_vl_moe", "qwen2_5_vl", "llava", "gemma4 E2B", "gemma4 26B"]
)
def test_logits_match(family, monkeypatch):
    model, processor, decoder = fused_decoder(family)
    rows = mixed_rows(processor)
    if not ON_GPU:  # the interpreter takes a second a step
        monkeypatch.setattr(paged, "PROGRAMS", 1)
        rows = [(inputs, 2 + number % 2) for number, (inputs, _) in enumerate([*rows[:4], *rows[6:7]])]
    answers = run_engine(decoder, rows, 40, 4, lambda: decoder.capture_graphs(capture()), budget=60)
    assert decoder.kernel_names["decode"] == "graphs"
    if ON_GPU:  # the median, as rounding can send a token to another of a tiny model's four experts
        assert max(logit_errors(*pair).median() for pair in pairs_with_oracle(model, rows, answers)) < TOLERANCE[DTYPE]
    else:
        assert largest_difference(model, rows, answers) < 1e-4


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma4 31B"])
def test_logits_match_with_shared_prefixes_and_drafts(family):
    model, processor, decoder = fused_decoder(family)
    rows = sharing_rows(processor)
    answers = run_engine(decoder, rows, 150, 6, lambda: decoder.capture_graphs(capture()), Oracle())
    assert max(logit_errors(*pair).median() for pair in pairs_with_oracle(model, rows, answers)) < TOLERANCE[DTYPE]


@pytest.mark.parametrize(("family", "scaling"), [("qwen3.5 moe", "block"), ("qwen3_vl", "row"), ("gemma4 26B", "row")])
def test_a_model_in_fp8_passes_the_canary(family, scaling, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(paged, "PROGRAMS", 1)
        monkeypatch.setattr(canary, "OUTPUT_TOKENS", 2)
        monkeypatch.setattr(canary, "BUFFERED_UPDATES", 0)
        round_to_fp8_as_a_gpu_does(monkeypatch)
    model, _ = FAMILIES[family](**({"hidden_size": 160, "initializer_range": 0.05} if scaling == "block" else {}))
    quantize_model(model.to(DEVICE, DTYPE), Fp8Scheme(scaling), keep_fp8=True)
    decoder = build_decoder(model, Backend(FusedKernels(delta_rule=False), pack=False))
    decoder.allocate(CacheSize(1, (2,) * len(decoder.spec.windows)))
    check = canary.Canary(decoder, model, [PreparedRequest(0, list(range(9)), 0)], 0, 100)
    check.check_operations()
    decoder.capture_graphs(capture())
    assert check.check_logits() > 0.001


def test_an_mtp_heads_drafts_are_made_and_verified_in_graphs(monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", paged.PROGRAMS if ON_GPU else 1)
    model, _ = tiny.qwen3_5(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    (head := MtpHead(model.get_decoder())).load_state_dict(mtp.PlainHead(model).state_dict())
    backend = Backend(FusedKernels(delta_rule=False), pack=False)
    decoder, drafts = build_decoder(model.to(DEVICE, DTYPE), backend, head.to(DEVICE, DTYPE)), []

    class Drafting(Oracle):
        def propose(self, rows, decodes_of):
            drafts.append(decoder.draft(decodes_of(rows), 2))
            return super().propose(rows, decodes_of)

    rows = [({"input_ids": torch.arange(5)[None]}, 17)]
    for prepare in (lambda: None, lambda: decoder.capture_graphs(capture())):
        answers = run_engine(decoder, rows, 2, 1, prepare, Drafting())
        ((ours, theirs),) = pairs_with_oracle(model, rows, answers)
        assert logit_errors(ours, theirs).max() < (TOLERANCE[DTYPE] if ON_GPU else 1e-4)
    assert drafts[0] == drafts[len(drafts) // 2]


def first_step(decoder):
    tables = [TableWrite(pool, 0, 0, [0]) for pool in range(len(decoder.spec.windows))]
    return Step([Chunk([5, 6, 7], 0, 0)], None, CacheUpdate(tables))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4 E2B"])
def test_a_chunk_gives_the_logits_of_a_choices_tokens(family, monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", 1)
    model, _, decoder = fused_decoder(family)
    decoder.allocate(CacheSize(1, (1,) * len(decoder.spec.windows)))
    decoder.forward(first_step(decoder))
    ours = decoder.forward(Step([Chunk([8, 9, 10], 3, 0, earlier_logits=2)])).logits[[1, 2, 0]]
    theirs = logits_after(model, {"input_ids": torch.tensor([[5, 6, 7, 8]])}, [9, 10])
    assert logit_errors(ours, theirs).max() < (TOLERANCE[DTYPE] if ON_GPU else 1e-4)


def test_the_assistant_drafts_in_a_graph_as_it_does_without(monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", 1)
    model, _ = FAMILIES["gemma4 E4B"]()
    assistant = tiny.gemma4_assistant(model, centroids=True).to(DEVICE, DTYPE)
    decoder = build_decoder(model.to(DEVICE, DTYPE), Backend(FusedKernels(delta_rule=False), pack=False), assistant)
    decoder.allocate(CacheSize(1, (1, 1)))
    drafts = []
    for _ in range(2):
        forward = decoder.forward(first_step(decoder))
        decoder.commit(forward, decoder.kernels.greedy(forward.logits))
        drafts.append(decoder.draft(Decodes.of([0], [3]), 3))
        if len(drafts) == 1:
            decoder.capture_graphs(capture())
    assert drafts[0] == drafts[1] and len(drafts[0][0]) == 3


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5 moe", "gemma4 E2B"])
def test_a_step_does_not_wait_for_the_device_before_it_reads_its_tokens(family):
    _, _, decoder = fused_decoder(family)
    decoder.allocate(CacheSize(2, (4,) * len(decoder.spec.windows)))
    decoder.capture_graphs(capture())
    places, sampled = np.zeros((2, 1), np.uint64), []
    # The torch stand-in for fla's prefill solves a system, and that checks its result on the host.
    for step, mode in ((first_step(decoder), "default"), (Step([], Decodes.of([0], [3])), "error")):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            forward = decoder.forward(step)
            sampled.append(decoder.commit(forward, decoder.kernels.sample(forward.logits, Filters(1, 1, 0.9), places)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ((token,),) = sampled[1].wait()
    assert forward.logits[0, token] == forward.logits.max()


@pytest.mark.parametrize("in_fp8", [False, True])
def test_each_candidate_passes_the_trials_of_a_small_model(in_fp8, monkeypatch):
    """Without a GPU, this is what runs the trials' own code. It leaves out the candidates that need one."""
    monkeypatch.setattr(paged, "PROGRAMS", paged.PROGRAMS if ON_GPU else 1)
    monkeypatch.setattr(measuring, "ROUNDS", 1)
    for sizes, value in ((trials.PICTURE_PATCHES, 40), (trials.PICTURES, 2)):
        monkeypatch.setitem(sizes, DEVICE.type, value)
    if not ON_GPU:
        round_to_fp8_as_a_gpu_does(monkeypatch)
    model, _ = tiny.qwen3_5(moe=True, hidden_size=512 if in_fp8 else 64, moe_intermediate_size=128 if in_fp8 else 32)
    if in_fp8:
        quantize_model(model.to(DTYPE), Fp8Scheme("block"), keep_fp8=True)
    kernels = FusedKernels(delta_rule=False)
    tuning = trials.tuning_for(model.to(DEVICE) if in_fp8 else model.to(DTYPE), Backend(kernels, False), 2, 6, DEVICE)
    wanted = (
        {"linear_fp8", "mix_experts_fp8"}
        if in_fp8
        else {"experts", "router", "delta_step", "vision_attention", "vision_stream"}
    )
    assert wanted <= {trial.operation for trial in tuning.trials}
    for trial in filter(lambda trial: trial.operation in wanted, tuning.trials):
        names = [*kernels.candidates()[trial.operation]]
        names, sent = (
            [name for name in names if ON_GPU or name not in ("cublaslt", "torch_varlen", "second_stream")],
            [],
        )
        with torch.inference_mode():
            assert [*measuring._run_trial(kernels, trial, names, Random(DEVICE, DTYPE), sent.append)] == names, sent


def test_a_model_runs_on_the_plain_delta_step_with_drafts(monkeypatch):
    monkeypatch.setattr(paged, "PROGRAMS", paged.PROGRAMS if ON_GPU else 1)
    model, _ = tiny.qwen3_5(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    (kernels := FusedKernels(delta_rule=False)).use("delta_step", {1: "triton_plain"})
    decoder, rows = (
        build_decoder(model.to(DEVICE, DTYPE), Backend(kernels, False)),
        [({"input_ids": torch.arange(5)[None]}, 17)],
    )
    ((ours, theirs),) = pairs_with_oracle(model, rows, run_engine(decoder, rows, 2, 1, drafter=Oracle()))
    assert decoder.text_model.delta_layers[0].write_interval == 1
    assert logit_errors(ours, theirs).max() < (TOLERANCE[DTYPE] if ON_GPU else 1e-4)
