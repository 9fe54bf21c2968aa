"""Holds `shardgen plan`'s estimate against published H100 throughputs, and prints it for the simulated workloads.

The published figures are vLLM 0.15's output tokens a second, from datatrove's inference benchmark. Its answers have
up to 1,024 tokens. We take them all to reach that, and its prompts to have 150.
"""

import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from random_models import byte_tokenizer, chat_template, save_without_weights
from workloads import WORKLOADS, write_shard

from shardgen import JobSpec
from shardgen.tools.plan import cost
from shardgen.tools.plan.plan import make_plan

PROMPT_TOKENS, OUTPUT_TOKENS, ROWS = 150, 1024, 10**6
# Layers, hidden size, MLP width, heads, rows in flight, GPUs, and the best output tokens a second for each GPU.
PUBLISHED = {
    "Qwen3-0.6B": (28, 1024, 3072, 16, 512, 1, 14069),
    "Qwen3-4B": (36, 2560, 9728, 32, 256, 1, 8086),
    "Qwen3-8B": (36, 4096, 12288, 32, 256, 1, 6443),
    "Qwen3-14B": (40, 5120, 17408, 40, 256, 2, 4549),
    "Qwen3-32B": (64, 5120, 25600, 64, 512, 4, 2078),
}


def least_row_seconds(shard: Path, gpu: str, **settings: Any) -> float:
    """By the roofline, with every answer at its limit."""
    plan = make_plan(JobSpec(input=shard, output=shard.parent / "out", **settings), 32, gpu, None, cost.Scale(ROWS))
    return plan.cost.gpu_hours[1] / cost.SLOWDOWN * 3600 / ROWS


@click.command(help=__doc__)
def main() -> None:
    rng, h100 = random.Random(0), cost.GPUS["H100"]
    with tempfile.TemporaryDirectory() as name:
        folder, prompts = Path(name), ["".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS)) for _ in range(32)]
        pq.write_table(pa.table({"prompt": prompts}), shard := folder / "a.parquet")
        for name, (layers, hidden, width, heads, rows, gpus, published) in PUBLISHED.items():
            sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width, "head_dim": 128}
            config = transformers.Qwen3Config(num_attention_heads=heads, num_key_value_heads=8, **sizes)
            config.save_pretrained(model := folder / name)
            byte_tokenizer([], chat_template=chat_template("")).save_pretrained(model)
            # GPUs that split a model between them count as one larger GPU.
            cost.GPUS["JOINED"] = cost.Gpu("JOINED", *(gpus * size for size in h100[1:4]))
            seconds = least_row_seconds(shard, "JOINED", model=model, max_new_tokens=OUTPUT_TOKENS, batch_size=rows)
            speed = OUTPUT_TOKENS / seconds / gpus
            figures = {"published": published, "roofline": round(speed), "slowdown": round(speed / published, 2)}
            click.echo(json.dumps({"model": name} | figures))
        for name, workload in WORKLOADS.items():
            settings = write_shard(workload, 32, save_without_weights(workload.model, folder / name), shard)
            seconds = least_row_seconds(
                shard, "H200", model=settings["model"], max_new_tokens=settings["max_new_tokens"]
            )
            click.echo(json.dumps({"workload": name, "rows_per_second": round(1 / seconds, 1)}))


if __name__ == "__main__":
    main()
