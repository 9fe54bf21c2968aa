"""The allocator really refuses, under an address-space limit in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import json, logging, resource, sys
import psutil
from shardgen import Generator, Request
from support import tiny

# A token's activations take about 1 MB: eight rows of 100 cannot fit in the room left, and one of 900 cannot.
model, tokenizer = tiny.text_model(intermediate_size=80_000, hidden_size=16, num_hidden_layers=2)
generator = Generator(model, tokenizer, engine=sys.argv[1], max_new_tokens=2)
requests = [Request(f"{number}" + "a" * 80) for number in range(8)] + [Request("b" * 900)]
expected = generator.generate(requests[:8])
logging.basicConfig(level="WARNING")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 350_000_000, -1))
results = generator.generate(requests)
print(json.dumps({"same": results[:8] == expected, "status": results[8].status, "error": results[8].error}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_real_failed_allocation_is_halved(engine):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, engine], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["same"]
    if engine == "padded":
        assert report["status"] == "oom" and "can't allocate memory" in report["error"]
    else:  # it goes in chunks
        assert report["status"] in ("ok", "truncated") and "oom_split {'batch_size': 1" in done.stderr
    assert f"oom_split {{'batch_size': {8 if engine == 'padded' else 9}" in done.stderr
