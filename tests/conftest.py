import os

import pytest
import torch
from hypothesis import settings

from shardgen import JobSpec, run_job
from support import tiny
from support.jobs import Events, Outcome

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

if not torch.cuda.is_available():  # Triton reads this when a kernel is defined, so it is set before any import
    os.environ["TRITON_INTERPRET"] = "1"

for name in [name for name in os.environ if name.startswith("SHARDGEN_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), *tiny.text_model())


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("smolvlm"), *tiny.smolvlm())


@pytest.fixture(params=["continuous", "padded"])
def engine(request):
    return request.param


@pytest.fixture
def job(tmp_path, llama_folder):
    """Runs a job in this process: by default the tiny Llama, from tmp_path/in to tmp_path/out."""

    def run(**settings):
        defaults = {"input": tmp_path / "in", "output": tmp_path / "out", "model": llama_folder}
        values = defaults | {"max_new_tokens": 6, "device": "cpu"} | settings
        events = Events()
        return Outcome(run_job(JobSpec(**values), on_event=events.append), events, values["output"])

    return run
