import os

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

from shardgen import JobSpec, run_job
from shardgen.kernels.device import Download
from shardgen.llm import prefetch
from support import seaweed, tiny
from support.chat_server import ChatServer
from support.jobs import Events, Outcome, violations
from support.web import WebServer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

if not torch.cuda.is_available():  # Triton reads this when a kernel is defined, so it is set before any import
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
for name in [name for name in os.environ if name.startswith(("SHARDGEN_", "JOB_COMPLETION_INDEX"))]:
    del os.environ[name]


@pytest.fixture(autouse=True, scope="session")
def kernel_choices_stay_out_of_the_users_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def every_event_follows_the_schema():
    violations.clear()
    yield
    assert not set(violations)


@pytest.fixture
def the_device_lags(monkeypatch):
    """As a busy GPU does, so that the host is a step ahead. A CPU has each step's tokens at once."""
    monkeypatch.setattr(Download, "is_ready", lambda self: False)


@pytest.fixture
def windows_fill(monkeypatch):
    """For tests of which rows run together, which otherwise depends on how busy the machine is."""
    monkeypatch.setattr(prefetch, "FILLING_S", 30)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), *tiny.text_model())


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("smolvlm"), *tiny.smolvlm())


@pytest.fixture(params=["continuous", "lagging", "padded"])
def engine(request):
    if request.param == "lagging":
        request.getfixturevalue("the_device_lags")
        return "continuous"
    return request.param


@pytest.fixture
def job(tmp_path, llama_folder):
    """Runs a job in this process: by default the tiny Llama, from tmp_path/in to tmp_path/out."""

    def run(on_event=lambda event: None, isolate=False, **settings):
        defaults = {"input": tmp_path / "in", "output": tmp_path / "out", "model": llama_folder}
        values = defaults | {"max_new_tokens": 6, "device": "cpu"} | settings
        events = Events()
        code = run_job(JobSpec(**values), on_event=lambda e: events.append(e) or on_event(e), isolate=isolate)
        return Outcome(code, events, values["output"])

    return run


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def ask(job, server):
    """Runs a job through a server that answers each prompt with itself."""
    return lambda **settings: job(**{"endpoint": server.url, "model": "any/name", "device": "auto"} | settings)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not seaweed.PROGRAM:
        pytest.skip("the S3 tests need SeaweedFS: put `weed` on PATH, or run `make tools`")
    with seaweed.Server(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """An empty folder, as a URL or a path."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3_server").new_folder()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_server" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_make_parametrize_id(val, argname):
    """Parallel workers must agree on every id, and bytes such as a gzip header's hold the time."""
    return argname if isinstance(val, bytes) else None
