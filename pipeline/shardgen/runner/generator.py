"""The engines for Python callers: requests in, results out, and no files."""

import logging
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardgen.errors import BadJobError
from shardgen.kernels import gate
from shardgen.kernels.device import choose_devices, choose_dtype
from shardgen.models.loading import LoadedModel, ModelName, load_model, with_adapter
from shardgen.records import Request, Result
from shardgen.runner.feed import Item
from shardgen.runner.inference import Inference, Surroundings
from shardgen.runner.wishes import check_drafter
from shardgen.settings import GeneratorSettings, validate
from shardgen.stores.location import Stores


class Generator:
    """Answers requests with one model, which is loaded and warmed up once.

    `model` is a hub name or a folder, or a loaded transformers model with its `processor` or tokenizer.
    `settings` are those of a job's prompt, model, batching and generation groups, by their job-file names.
    """

    def __init__(self, model: Any, processor: Any = None, **settings: Any) -> None:
        valid = validate(GeneratorSettings, settings)
        by_name = isinstance(model, str | os.PathLike)
        if by_name != (processor is None):
            raise BadJobError("give a model's name alone, or a loaded model together with its processor")
        if not by_name and (
            fixed := sorted(settings.keys() & {"device", "dtype", "revision", "trust_remote_code", "adapter"})
        ):
            raise BadJobError(f"{', '.join(fixed)} cannot be set for a model that is already loaded")
        if valid.require_fast_kernels:
            gate.refuse_unless_ready(gate.inspect_machine(valid.device if by_name else str(model.device)))
        if by_name:
            devices = choose_devices(valid.device)
            name = ModelName(os.fspath(model), valid.revision, valid.trust_remote_code)
            check_drafter(valid, name)
            loaded = load_model(name, devices, choose_dtype(valid.dtype, devices[0]))
            loaded = with_adapter(loaded, valid.adapter) if valid.adapter else loaded
        else:
            loaded = LoadedModel(model.eval(), processor)
            check_drafter(valid, loaded)
        self._settings = valid
        self._inference = Inference(loaded, valid, _log, Surroundings(Stores(emit=_log)))
        self._lock = threading.Lock()

    @property
    def engine(self) -> str:
        """The engine in use: `continuous` or `padded`."""
        return str(self._inference.facts["engine"])

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result a request, in order. A request that fails has a result that says why."""
        listed = list(requests)
        for request in listed:
            if not isinstance(request, Request):
                raise TypeError(f"generate takes Request objects, not {type(request).__name__}")
        results: dict[int, Result] = {}
        with self._lock:
            self._inference.answer([Item(*pair) for pair in enumerate(listed)], results.__setitem__)
        return [replace(results[number], id=request.id) for number, request in enumerate(listed)]


def _log(event: str, level: str = "info", **fields: Any) -> None:
    logging.getLogger("shardgen").log(logging.getLevelNamesMapping()[level.upper()], "%s %s", event, fields)
