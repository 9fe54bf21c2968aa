"""Choosing kernels at start-up. The children that check and time them are real processes."""

import json
import weakref
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from click.testing import CliRunner

from shardgen.cli.main import main
from shardgen.engine import build
from shardgen.kernels import device
from shardgen.kernels.autotune import choosing, measuring
from shardgen.kernels.autotune.choosing import Tuning, winner
from shardgen.kernels.autotune.measuring import Timing
from shardgen.kernels.autotune.trials import Random, Trial
from shardgen.kernels.cpu.library import compiled
from shardgen.kernels.portable import Kernels
from shardgen.models import families
from shardgen.models.backend import Backend
from support.candidates import Faulty
from support.jobs import write_shard
from support.media import encoded, picture

TRIALS = [Trial("vision_attention", patches, (40, 2, 16)) for patches in (40, 160)]
needs_compiler = pytest.mark.skipif(not compiled(torch.float32), reason="needs a C compiler with OpenMP")


@pytest.fixture(autouse=True)
def measured(tmp_path, monkeypatch):
    """A new machine, on which even a tiny model is tuned. Holds an entry for each measuring."""
    calls, measure = [], choosing.measure
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "MIN_TUNED_WEIGHTS", 0)
    monkeypatch.setattr(choosing, "measure", lambda *arguments: calls.append(1) or measure(*arguments))
    return calls


def tuning(*names, trials=TRIALS, dtype=torch.float32):
    return Tuning(Faulty(*names), trials, torch.device("cpu"), dtype)


@pytest.fixture
def captions(job, tmp_path, smolvlm_folder):
    write_shard(tmp_path / "in/a.parquet", image=[encoded(picture(seed)) for seed in range(3)])
    return lambda **settings: job(model=smolvlm_folder, prompt="Hi", **settings)


def kernels_of(outcome):
    return outcome.events.named("model_loaded")[0]["kernels"]


def test_a_challenger_must_win_by_a_twentieth():
    assert winner({"first": Timing(1.0), "second": Timing(0.96)}) == "first"
    assert winner({"failed": Timing(None, "no"), "first": Timing(1.0), "second": Timing(0.94)}) == "second"
    assert winner({"failed": Timing(None, "no")}) is None


def test_a_call_goes_to_the_winner_at_the_nearest_size():
    own = tuning("raises", "wrong")
    own.apply(
        {TRIALS[0]: {"raises": Timing(1), "wrong": Timing(2)}, TRIALS[1]: {"raises": Timing(2), "wrong": Timing(1)}}
    )
    assert own.kernels.attend_pictures(torch.ones(81), None, "values") == "values"
    with pytest.raises(SyntaxError):
        own.kernels.attend_pictures(torch.ones(79), None, None)
    assert own.kernels.names["vision_attention"] == "raises near 40 tokens, wrong near 160 tokens"


def test_no_faulty_candidate_ends_the_job_or_is_chosen(captions, tmp_path, monkeypatch):
    offered = "wrong", "crashes", "raises", "slow", "sound"
    expected = captions(engine="padded", output=tmp_path / "padded").table
    monkeypatch.setattr(families, "choose_backend", lambda model: Backend(Faulty(*offered), pack=False))
    outcome = captions()
    faults = {event["kernel"]: event["message"] for event in outcome.events.named("kernel_rejected")}
    assert outcome.table == expected and kernels_of(outcome)["vision_attention"] in ("slow", "sound")
    assert "differs from" in faults.pop("wrong") and "Segmentation fault" in faults.pop("crashes")
    assert "ptxas failed" in faults.pop("raises") and not faults


def test_torch_takes_over_where_no_candidate_passes(captions, monkeypatch):
    monkeypatch.setattr(families, "choose_backend", lambda model: Backend(Faulty("crashes"), pack=False))
    outcome = captions()
    assert outcome.code == 0 and outcome.events.named("slow_kernels")[0]["kernel"] == "vision_attention"
    assert not list(choosing.cache_folder().glob("*.json"))


@pytest.mark.slow
def test_a_fault_of_the_moment_is_not_cached(measured, monkeypatch):
    monkeypatch.setattr(measuring, "PATIENCE_S", 15)
    timings = tuning("hangs", "too large", "sound").timings()
    assert [one.may_pass for one in timings[TRIALS[1]].values()] == [True, True, False]
    assert winner(timings[TRIALS[1]]) == "sound" and not list(choosing.cache_folder().glob("*.json"))


def test_a_child_that_cannot_start_leaves_the_usual_kernels(monkeypatch):
    monkeypatch.setattr(measuring, "CHILD", "raise SystemExit(9)")
    own = tuning("sound")
    assert not own.apply(own.timings()) and "attend_pictures" not in vars(own.kernels)


def test_the_cache_goes_by_machine_versions_and_shapes_and_may_be_damaged_or_unwritable(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(
        choosing, "measure", lambda *_: calls.append(1) or {one: {"sound": Timing(1)} for one in TRIALS}
    )
    first = tuning("sound").timings()
    assert tuning("sound").timings() == first and len(calls) == 1
    for damage in ("", "[]", '[{"timings": {"sound": ["x", 1, 2]}}, {}]'):
        next(choosing.cache_folder().glob("*.json")).write_text(damage)
        assert tuning("sound").timings() == first
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert tuning("sound").timings() == first and len(calls) == 5
    others = [tuning("slow"), tuning("sound", trials=TRIALS[:1]), tuning("sound", dtype=torch.bfloat16)]
    keys = {one.key for one in (tuning("sound"), *others)}
    for name in ("_machine", "_version"):
        monkeypatch.setattr(choosing, name, lambda _: "another")
        keys.add(tuning("sound").key)
    assert len(keys) == 6


@needs_compiler
def test_a_jobs_workers_take_the_first_ones_choice_whatever_their_machines_have_cached(captions, measured, tmp_path):
    first = kernels_of(captions(limit=1))
    (stored,) = (tmp_path / "out/_shardgen/kernels").iterdir()
    other = "onednn_packed" if first["linear"] == "c" else "c"
    (entries := json.loads(stored.read_text()))[0]["timings"][other][0] = 0
    stored.write_text(json.dumps(entries))
    resumed, new = captions(), captions(output=tmp_path / "new")
    assert kernels_of(resumed)["linear"] == other and kernels_of(new) == first
    assert resumed.table == new.table and len(measured) == 1


@needs_compiler
def test_check_prints_the_timings_and_a_job_then_uses_them(captions, measured, smolvlm_folder):
    done = CliRunner().invoke(main, ["check", "--model", smolvlm_folder, "--device", "cpu"])
    chosen = {line.split()[0]: line.split()[2] for line in done.stdout.splitlines() if line.endswith("chosen")}
    assert done.exit_code == 3 and chosen.keys() == {"linear", "vision_attention"} and "onednn_packed" in done.stdout
    assert chosen.items() <= kernels_of(captions()).items() and len(measured) == 1
    assert "--dtype needs --model" in CliRunner().invoke(main, ["check", "--dtype", "bfloat16"]).stderr


def test_the_prefill_trial_finds_a_state_that_is_not_carried_over():
    class Forgetful(Kernels):
        def candidates(self):
            def forgetting(channels, a, b, layer, prompts):
                layer.state.zero_()
                return Kernels.delta_prompts(self, channels, a, b, layer, prompts)

            return {"delta_prefill": {"forgetful": forgetting, "sound": partial(Kernels.delta_prompts, self)}}

    trial, random = Trial("delta_prefill", 1600, (1, 16, 4, 16)), Random(torch.device("cpu"), torch.float32)
    assert [*measuring._run_trial(Forgetful(), trial, ["forgetful", "sound"], random, lambda _: None)] == ["sound"]


def test_a_graph_keeps_its_inputs_alive(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    monkeypatch.setattr(device, "_capture_stream", MagicMock())
    alive = weakref.ref(x := torch.ones(3))
    replay = device.cuda_capture(torch.device("cpu"))(partial(torch.neg, x))
    del x
    assert alive() is not None and replay().tolist() == [-1] * 3
