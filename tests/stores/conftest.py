import time
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from shardgen.stores import location
from support.hub import TOKEN, Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        for owner, name, value in [
            (constants, "ENDPOINT", server.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "cache")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_XET", True),
            (hf_api.api, "endpoint", server.url),
            (datasets.config, "HF_ENDPOINT", server.url),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
            (datasets.config, "USE_PARQUET_EXPORT", False),  # that asks another host
            (location, "FIRST_PAUSE_S", 0.01),
            (location, "LONGEST_PAUSE_S", 0.05),
            *(
                (module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
                for module in (_http, file_download)
            ),
        ]:
            monkeypatch.setattr(owner, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
