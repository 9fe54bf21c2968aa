"""What n-gram drafting gains on copy-heavy requests one at a time, and what it costs on a shard at full batch.

python benchmarks/drafting.py                  the first
python benchmarks/drafting.py SHARD.parquet    the second
"""

import json
import statistics
import sys
import time

import pyarrow.parquet as pq

from shardgen import Generator, Request

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RUNS = 3
COPY_HEAVY = [
    "Correct the spelling, and change nothing else:\n\nThe harbour office opens at seven and closes at four, exept on "
    "market days, when it stays open until the last boat has been unloaded. Visitors who wish to moor overnight must "
    "sign the register, pay the fee in advance, and leave a telephone number at which they can be reached.",
    "Rename the variable total to amount, and show the whole function:\n\ndef invoice(items, rate):\n    total = 0\n"
    "    for name, price, count in items:\n        total += price * count\n    tax = round(total * rate, 2)\n"
    "    return {'net': total, 'tax': tax, 'gross': total + tax}",
    'Repeat this JSON with "stock" set to 12:\n\n{"name": "Enamel kettle", "colour": "dark green", "litres": 1.7, '
    '"stock": 3, "supplier": {"name": "North Quay Hardware", "city": "Aberdeen"}, "tags": ["kitchen", "camping"]}',
]


def compare(title, requests, **settings):
    """Each run has a new generator, which remembers no earlier answer. The two kinds take turns."""
    seconds, tokens = {"none": [], "ngram": []}, {}
    for _ in range(RUNS):
        for drafter, own in seconds.items():
            generator = Generator(MODEL, drafter=drafter, **settings)
            started = time.perf_counter()
            tokens[drafter] = [result.token_ids for result in generator.generate(requests)]
            own.append(round(time.perf_counter() - started, 2))
            counts = generator._llm.savings
            del generator
    ratio = statistics.median(seconds["none"]) / statistics.median(seconds["ngram"])
    same = sum(plain == drafted for plain, drafted in zip(*tokens.values(), strict=True))
    print(
        json.dumps(
            {"case": title, "speed_up": round(ratio, 2), "same_rows": f"{same}/{len(requests)}", **seconds, **counts}
        )
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        prompts = pq.read_table(sys.argv[1])["prompt"].to_pylist()
        compare("the shard, full batch", list(map(Request, prompts)), max_new_tokens=192)
    else:
        compare("copy-heavy, batch 1", list(map(Request, COPY_HEAVY)), batch_size=1, max_new_tokens=128)
