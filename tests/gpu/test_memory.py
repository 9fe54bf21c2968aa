"""Real CUDA memory: a cap makes the allocator refuse."""

import pytest
import torch

from shardgen.engine.build import EngineConfig, build_engine
from shardgen.engine.planner import Limits
from shardgen.errors import UnfitMachineError
from shardgen.models.loading import LoadedModel, ModelName, load_model
from shardgen.types.prepared import PreparedRequest
from support import tiny
from support.gpu import DEVICE, DTYPE, needs_gpu

pytestmark = [pytest.mark.slow, needs_gpu]


@pytest.fixture
def cap():
    def leave(room):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved(DEVICE) + room
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(DEVICE)[1], DEVICE)

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


@pytest.mark.parametrize("name", ["continuous", "padded"])
def test_a_real_oom_is_halved_and_only_a_huge_row_that_cannot_be_cut_fails(name, cap):
    # A token's activations take about 1.5 MB: one row of 100 fits in the room left, and neither 8 nor 900 do.
    model, tokenizer = tiny.text_model(intermediate_size=256_000, initializer_range=0.02)
    loaded, events = LoadedModel(model.to(DEVICE, DTYPE), tokenizer), []
    requests = [PreparedRequest(key, [key + 1] * length, 2) for key, length in enumerate([100] * 8 + [900])]
    wishes = EngineConfig(name, 8, Limits(8, 1000, 1.25, 1024))
    built = build_engine(loaded, wishes, requests[:2], lambda event, **_: events.append(event))
    assert built.facts["engine"] == name and not events

    cap(500_000_000)
    built.engine.add(requests)
    done = []
    while built.engine.busy:
        done += built.engine.step()
    failures = {completion.key: completion.failure and completion.failure.status for completion in done}
    assert failures == dict.fromkeys(range(8)) | {8: "oom" if name == "padded" else None} and "oom_split" in events


def test_a_model_that_does_not_fit_is_an_error_and_is_not_offloaded(tmp_path, cap):
    folder = tiny.save(tmp_path, *tiny.text_model(intermediate_size=1_000_000))
    cap(0)
    with pytest.raises(UnfitMachineError, match="does not fit"):
        load_model(ModelName(folder), [DEVICE], torch.float32)
