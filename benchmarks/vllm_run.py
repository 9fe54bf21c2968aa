"""vLLM's offline engine on a shard, with the settings in the shard's `workload` metadata.

Run it with the Python of an environment that has vLLM. The last line that it prints is JSON.
"""

import argparse
import io
import json
import os
import time
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

# In one process, on loopback, on all of our cores, and reporting to nobody.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in os.sched_getaffinity(0)),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def messages_of(row, shard):
    if (image := row.get("image")) is None:
        return [{"role": "user", "content": row["prompt"]}]
    pixels = Image.open(io.BytesIO(image) if isinstance(image, bytes) else shard.parent / image).convert("RGB")
    parts = [{"type": "image_pil", "image_pil": pixels}, {"type": "text", "text": row["prompt"]}]
    return [{"role": "user", "content": parts}]


def measure(shard, dtype, max_model_len, random_weights):
    os.environ.update(ENVIRONMENT)
    workload, launched = json.loads(pq.read_schema(shard).metadata[b"workload"]), time.perf_counter()
    import vllm

    options = {"dtype": dtype, "max_model_len": max_model_len, "mm_processor_kwargs": workload.get("processor_options")}
    options |= {"max_num_seqs": workload["batch_size"]} if "batch_size" in workload else {}
    llm = vllm.LLM(workload["model"], load_format="dummy" if random_weights else "auto", **options)
    sampling = {"temperature": 0, "max_tokens": workload["max_new_tokens"], **workload.get("sampling", {})}
    if "choice" in workload:
        sampling["structured_outputs"] = vllm.sampling_params.StructuredOutputsParams(choice=workload["choice"])
        # Its grammar backend starts on first use, which is start-up and not generation.
        llm.chat([{"role": "user", "content": "Hello"}], vllm.SamplingParams(**sampling), use_tqdm=False)
    started = time.perf_counter()
    rows = pq.read_table(shard).to_pylist()
    if "prompts" in workload:  # a request for each, about the same picture
        rows = [row | {"prompt": prompt} for row in rows for prompt in workload["prompts"]]
    conversations = [messages_of(row, shard) for row in rows]
    replies = llm.chat(conversations, vllm.SamplingParams(**sampling, ignore_eos=random_weights), use_tqdm=False)
    answers = [list(output.token_ids) for reply in replies for output in reply.outputs]
    times = {"start_up_seconds": started - launched, "seconds": time.perf_counter() - started}
    return times | {"completion_tokens": sum(map(len, answers)), "answers": answers}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard", type=Path)
    parser.add_argument("--dtype", default="float32", help="vLLM's own default is the checkpoint's: auto")
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--random-weights", action="store_true")
    print(json.dumps(measure(**vars(parser.parse_args()))))
