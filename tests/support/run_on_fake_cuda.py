"""Runs each pass of the true-size models on fake CUDA tensors, where a wait for the device raises.

Prints first which kinds of wait are refused, and then each pass's launches and bytes.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from fake_cuda import DEVICE, fake_cuda, to_fake
from random_models import MODELS, save_without_weights

from shardgen.engine.output import SequenceOutput
from shardgen.engine.sampling import choose, logprobs
from shardgen.kernels.step import CacheUpdate, Chunk, Decodes, Step, TableWrite
from shardgen.models.decoder import CacheSize
from shardgen.models.families import build_decoder
from shardgen.models.loading import ModelName, load_meta_model
from shardgen.models.mtp import empty_head
from shardgen.types.prepared import SamplingParams
from support.families import prepared
from support.media import picture
from support.oracle import chat_inputs

ROWS, PICTURES = 512, 4
WITH_MTP = "Qwen3.5-9B-FP8"
WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "boolean indexing": lambda x: x[x > 0],
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "bincount": lambda x: x.bincount(),
    "mixed devices": lambda x: x + torch.ones(4),
    "a blocking upload": lambda x: torch.ones(4).pin_memory().to(x.device),
    "an upload from pageable memory": lambda x: torch.ones(4).to(x.device, non_blocking=True),
}


def is_refused(cuda, wait):
    x = torch.ones(4, dtype=torch.long, device=DEVICE)
    try:
        with cuda.counting():
            wait(x)
    except Exception as error:
        return type(error).__name__ in ("HostWaitError", "DataDependentOutputException", "DynamicOutputShapeException")
    return False


def passes(decoder, request):
    greedy = SamplingParams(frozenset())
    sampled = SamplingParams(frozenset(), temperature=0.7, top_k=50, top_p=0.9, repetition_penalty=1.1)
    decodes = Decodes.of(range(ROWS), [900] * ROWS)._replace(shared_pages=np.full(ROWS, 4))
    pools = range(len(decoder.spec.windows))
    tables, media = [TableWrite(pool, 0, 28, [7]) for pool in pools], []

    def step(inputs, params):
        forward = decoder.forward(inputs)
        outputs = [SequenceOutput(replace(request, params=params))] * len(forward.slots)
        tokens = choose(decoder.kernels, outputs, (), forward.logits[: len(outputs)])
        if params.logprobs_top:
            logprobs(forward.logits, tokens, [(len(forward.logits) - 1, 5)], params.logprobs_top)
        decoder.commit(forward, tokens)

    def mixed():
        """Whole prompts with pictures, and a chunk that goes on from a prefix."""
        chunks = [Chunk(request.tokens, 0, ROWS + n, embedded) for n, embedded in enumerate(media)]
        update = CacheUpdate(tables, {pool: {3: 4} for pool in pools}, {ROWS + PICTURES: 0})
        step(Step([*chunks, Chunk([0] * 100, 2000, ROWS + PICTURES)], decodes, update), greedy)

    def drafted():
        if decoder.assistant:
            decoder.assistant.advance(decoder.packer.pack([], decoder.assistant.looking_back(decodes, 0)))
        decoder.forward(Step([], decodes._replace(drafts=[[1, 2, 3]] * ROWS)))

    return {
        "vision": lambda: media.extend(decoder.embed_media([request] * PICTURES)),
        "decode": lambda: step(Step([], decodes, CacheUpdate(tables)), greedy),
        "sampled": lambda: step(Step([], decodes), sampled),
        "mixed": mixed,
        "scored": lambda: step(Step([Chunk([0] * 3, 900, ROWS, None, 2)], decodes), replace(greedy, logprobs_top=5)),
        "drafted": drafted,
    }


def with_the_vendors_kernels(kernels):
    """torch checks their shapes and strides here too."""
    for operation, name in (("linear_fp8", "cublaslt"), ("vision_attention", "torch_varlen")):
        kernels.use(operation, {1: name})


def main():
    with tempfile.TemporaryDirectory() as folder:
        folders = {name: str(save_without_weights(name, Path(folder, name))) for name in MODELS}
        models = {name: load_meta_model(ModelName(path), torch.bfloat16) for name, path in folders.items()}
    image = picture(0, (1024, 768))
    requests = {name: prepared(chat_inputs(loaded.processor, "Describe.", [image])) for name, loaded in models.items()}
    head = empty_head(models[WITH_MTP].model)
    with fake_cuda() as cuda:
        print(json.dumps({name: is_refused(cuda, wait) for name, wait in WAITS.items()}))
        for name, loaded in models.items():
            decoder = build_decoder(to_fake(loaded.model), assistant=to_fake(head) if name == WITH_MTP else None)
            assert "torch" not in [kernel for part, kernel in decoder.kernel_names.items() if part != "linear"]
            decoder.expect_drafts(3)
            decoder.allocate(CacheSize(2 * ROWS, (9999,) * len(decoder.spec.windows)))
            for stage, work in passes(decoder, requests[name]).items():
                with cuda.counting() as launches:
                    work()
                gigabytes = round(sum(launch.nbytes for launch in launches) / 1e9, 1)
                print(json.dumps({"model": name, "pass": stage, "launches": len(launches), "gigabytes": gigabytes}))
            if name == "Qwen3-VL-8B-FP8":
                with_the_vendors_kernels(decoder.kernels)
                with cuda.counting() as launches:
                    for work in passes(decoder, requests[name]).values():
                        work()
                names = {launch.name for launch in launches}
                assert {"_scaled_mm", "_varlen_attn"} <= names and not {"_linear_fp8", "_attend_picture"} & names, names


if __name__ == "__main__":
    main()
