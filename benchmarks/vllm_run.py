"""vLLM's offline engine at its defaults on a shard, with the settings in the shard's `workload` metadata.

Run it with the Python of an environment that has vLLM. The last line that it prints is JSON.
"""

import argparse
import asyncio
import io
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import torch
from PIL import Image

CORES = sorted(os.sched_getaffinity(0))
# On loopback, and reporting to nobody.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
# On a CPU the model needs every core, and a second process would only take turns with it.
ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def picture_of(row, shard):
    image = row["image"]
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else shard.parent / image).convert("RGB")


def messages_of(row, shard):
    if "after" in row:  # the next turn of another row's conversation
        turns = [{"role": "assistant", "content": row["answer"]}, {"role": "user", "content": row["prompt"]}]
        return [*messages_of(row["after"], shard), *turns]
    if row.get("image") is None:
        return [{"role": "user", "content": row["prompt"]}]
    parts = [{"type": "image_pil", "image_pil": picture_of(row, shard)}, {"type": "text", "text": row["prompt"]}]
    return [{"role": "user", "content": parts}]


def offline(vllm, options, shard):
    """As most people call it: one `LLM.chat` with all rows."""
    llm = vllm.LLM(**options)
    return lambda rows, params: llm.chat([messages_of(row, shard) for row in rows], params, use_tqdm=False)


def fed_in_parallel(vllm, options, shard):
    """A thread for each core decodes and prepares rows, while the engine works on the earlier ones."""
    from vllm.renderers import ChatParams
    from vllm.v1.engine.async_llm import AsyncLLM

    # vLLM's cache of processed pictures serves only one thread.
    options = options | {"renderer_num_workers": len(CORES), "mm_processor_cache_gb": 0}
    loop, pool = asyncio.new_event_loop(), ThreadPoolExecutor(len(CORES))
    engine = AsyncLLM.from_engine_args(vllm.AsyncEngineArgs(**options))
    chat = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})

    async def answer(number, row, params, preparing):
        async with preparing:
            messages = await loop.run_in_executor(pool, messages_of, row, shard)
            _, (prompt,) = await engine.renderer.render_chat_async([messages], chat)
        params.output_kind = vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        return [reply async for reply in engine.generate(prompt, params, f"{time.time()} {number}")][-1]

    async def answer_all(rows, params):
        preparing, pairs = asyncio.Semaphore(2 * len(CORES)), enumerate(zip(rows, params, strict=True))
        return await asyncio.gather(*(answer(number, row, own, preparing) for number, (row, own) in pairs))

    return lambda rows, params: loop.run_until_complete(answer_all(rows, params))


def three_passes(generate, params_of, rows, asks):
    """Caption every picture, rewrite every complete caption, and then judge each rewrite beside its picture."""

    def complete(rows, ask):
        replies.extend(own := generate(rows, [params_of(ask)] * len(rows)))
        pairs = zip(rows, (reply.outputs[0] for reply in own), strict=True)
        return [(row, output.text.strip()) for row, output in pairs if output.finish_reason == "stop"]

    replies, (caption, rewrite, judge) = [], asks.values()
    captions = complete([row | {"prompt": caption["prompt"]} for row in rows], caption)
    texts = [
        {"prompt": rewrite["prompt_template"].format(generated_caption=text), "of": (row, text)}
        for row, text in captions
    ]
    turns = [
        {
            "prompt": judge["prompt_template"].format(generated_rewrite=text),
            "after": row["of"][0],
            "answer": row["of"][1],
        }
        for row, text in complete(texts, rewrite)
    ]
    complete(turns, judge)
    return replies


def measure(shard, dtype, max_model_len, random_weights, parallel):
    os.environ.update(ENVIRONMENT | ({} if torch.cuda.device_count() else ON_A_CPU))
    workload, launched = json.loads(pq.read_schema(shard).metadata[b"workload"]), time.perf_counter()
    import vllm

    options = {"model": workload["model"], "dtype": dtype, "max_model_len": max_model_len}
    options |= {"mm_processor_kwargs": workload.get("processor_options")}
    options |= {"load_format": "dummy" if random_weights else "auto"}
    options |= {"max_num_seqs": workload["batch_size"]} if "batch_size" in workload else {}
    generate = (fed_in_parallel if parallel else offline)(vllm, options, shard)
    sampling = {"temperature": 0, "ignore_eos": random_weights, **workload.get("sampling", {})}

    def params_of(row):
        return vllm.SamplingParams(**sampling, max_tokens=row.get("max_new_tokens") or workload["max_new_tokens"])

    if "choice" in workload:
        sampling["structured_outputs"] = vllm.sampling_params.StructuredOutputsParams(choice=workload["choice"])
        generate([{"prompt": "Hello"}], [params_of({})])  # its grammar backend starts on first use
    started = time.perf_counter()
    rows = pq.read_table(shard).to_pylist()
    if "prompts" in workload:  # a request for each, about the same picture
        rows = [row | {"prompt": prompt} for row in rows for prompt in workload["prompts"]]
    if "ask" in workload:
        replies = three_passes(generate, params_of, rows, workload["ask"])
    else:
        replies = generate(rows, list(map(params_of, rows)))
    answers = [list(output.token_ids) for reply in replies for output in reply.outputs]
    times = {"start_up_seconds": started - launched, "seconds": time.perf_counter() - started}
    print(json.dumps(times | {"completion_tokens": sum(map(len, answers)), "answers": answers}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path)
    parser.add_argument("--dtype", default="auto", help="by default the checkpoint's, which is mostly bfloat16")
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--parallel", action="store_true", help="feed its asynchronous engine from many threads")
    measure(**vars(parser.parse_args()))
