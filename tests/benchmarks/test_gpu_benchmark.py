"""The GPU benchmark cannot be run here at its true size, so its sizes and its sums are checked apart."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from shardgen.engine.build import Wishes, build_engine
from shardgen.engine.planner import Limits
from shardgen.records import Prepared
from support.jobs import Events


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu

    return gpu


@pytest.mark.parametrize(("name", "billions"), [("qwen", 9.4), ("gemma", 7.5)])
def test_the_models_have_their_true_size(benchmark, name, billions):
    workload = benchmark.WORKLOADS[name]
    with torch.device("meta"):
        model = workload.model_class.from_config(workload.config(False))
    assert round(model.num_parameters() / 1e9, 1) == billions


def test_it_runs_both_workloads_when_shrunk(benchmark):
    done = CliRunner().invoke(benchmark.main, "--tiny --rows 3 --batch-size 2 --longest 16", catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert [done.output.count(text) for text in ("tokens/s", "ratio", "GB/s", "TFLOP/s")] == [4, 2, 2, 2]


def test_the_work_of_a_known_run(benchmark):
    workload = benchmark.WORKLOADS["gemma"]
    loaded = benchmark.random_model(workload.model_class, workload.config(True), torch.device("cpu"), torch.float32)
    engine = build_engine(loaded, Wishes("continuous", 1, Limits(1, 1000, 1)), [], Events()).engine
    meter = benchmark.Meter(engine.decoder, loaded.model.lm_head)
    benchmark.answer(engine, [Prepared(0, [5] * 600, 2)], meter.add_step)  # one prefill, and one decode step

    def layer(head, own_keys):  # its matrices: q and o, k and v, the MLP, the per-layer input
        return 64 * (2 * 8 * head + own_keys * 2 * 2 * head + 3 * 96 + 2 * 16)

    layers = sum(5 * layer(32, own) + layer(64, own) for own in (True, False))
    cache = 2 * 2 * (10 * 32 * 512 + 2 * 64 * 601)  # ten layers with a window, two without
    assert meter.decode_bytes == 4 * (layers + 64 * 12 * 16 + 64 * 2048 + cache)
    assert meter.prefill_operations == 2 * 600 * 5 * layer(32, True)
