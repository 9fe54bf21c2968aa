"""vLLM's offline engine on a shard, greedy and in float32. Run it with the Python of an environment that has vLLM.

The last line that it prints is JSON.
"""

import io
import json
import os
import sys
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


def measure(shard):
    os.environ.update(ENVIRONMENT)
    workload, clock = json.loads(pq.read_schema(shard).metadata[b"workload"]), [time.perf_counter()]
    import vllm

    options = {"dtype": "float32", "max_model_len": 2048, "mm_processor_kwargs": workload.get("processor_options")}
    llm, greedy = (
        vllm.LLM(workload["model"], **options),
        vllm.SamplingParams(temperature=0, max_tokens=workload["max_new_tokens"]),
    )
    clock.append(time.perf_counter())
    replies = llm.chat([messages_of(row, shard) for row in pq.read_table(shard).to_pylist()], greedy, use_tqdm=False)
    answers = [list(reply.outputs[0].token_ids) for reply in replies]
    times = {"start_up_seconds": clock[1] - clock[0], "seconds": time.perf_counter() - clock[1]}
    return times | {"completion_tokens": sum(map(len, answers)), "answers": answers}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
