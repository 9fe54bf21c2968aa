"""A handler for Hugging Face Inference Endpoints."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardgen.api.generator import StreamingGenerator, as_result
from shardgen.errors import BadJobError, JobError, suggestion
from shardgen.types.answer import FAILED
from shardgen.types.params import REQUEST_OPTIONS, SAMPLING, GenerationParams
from shardgen.types.request import Request

__all__ = ["EndpointHandler"]

SWITCHES = {"use_mtp": True, "do_sample": True, "raw": False}
DEFAULTS = {"max_new_tokens": 200, "temperature": 0.7}
OPTIONAL = [name for name in GenerationParams.in_group(SAMPLING) if name in REQUEST_OPTIONS]


class EndpointHandler:
    """Serves `SHARDGEN_MODEL`, or else the model at `path`, with the drafter `SHARDGEN_DRAFTER` if that is set."""

    def __init__(self, path: str = "") -> None:
        model = os.environ.get("SHARDGEN_MODEL") or os.fspath(path)
        if not model:
            raise BadJobError("give the handler a model's path, or set SHARDGEN_MODEL")
        self._generator = StreamingGenerator(model, drafter=os.environ.get("SHARDGEN_DRAFTER") or "none")
        for use_mtp in (False, True):
            self({"inputs": "Hello", "parameters": {"max_new_tokens": 8, "use_mtp": use_mtp}})

    def __call__(self, data: Mapping[str, Any], is_abandoned: Callable[[], bool] = bool) -> list[dict[str, Any]]:
        """`inputs` is a text or a list of messages. Raises ValueError for a request that is wrong.

        `is_abandoned` is asked between steps. Once it is true, the work ends with JobError.
        """
        if not isinstance(data, Mapping):
            raise BadJobError("the request must be an object with inputs")
        inputs, parameters = data.get("inputs"), data.get("parameters") or {}
        if not isinstance(parameters, Mapping):
            raise BadJobError("parameters must be an object")
        given, known = {name: value for name, value in parameters.items() if value is not None}, [*SWITCHES, *DEFAULTS]
        for name in given.keys() - {*known, *OPTIONAL}:
            raise BadJobError(f"unknown parameter {name}{suggestion(name, [*known, *OPTIONAL])}")
        use_mtp, do_sample, raw = (_switch(name, given.pop(name, default)) for name, default in SWITCHES.items())
        settings = self._generator.settings_with({"seed": secrets.randbits(63), **DEFAULTS, **given, "raw": raw})
        if not do_sample:
            settings = settings.model_copy(update={"temperature": 0})

        started = time.perf_counter()
        result = as_result(self._generator.answer(_request(inputs), settings, use_mtp, is_abandoned=is_abandoned), None)
        seconds = time.perf_counter() - started
        if result.status in FAILED:
            raise (BadJobError if result.status == "invalid" else JobError)(result.error)
        return [
            {
                "generated_text": result.generated_text,
                "finish_reason": result.finish_reason,
                "prompt_tokens": result.prompt_tokens,
                "generated_tokens": result.completion_tokens,
                "elapsed_seconds": round(seconds, 6),
                "tokens_per_second": round(result.completion_tokens / seconds, 2),
                "use_mtp": use_mtp and self._generator.can_draft and result.completion_tokens > 1,
                "do_sample": settings.temperature > 0,
                "temperature": settings.temperature or None,
            }
        ]


def _switch(name: str, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise BadJobError(f"{name} must be true or false, not {value!r:.40}") from None


def _request(inputs: Any) -> Request:
    if isinstance(inputs, str) and inputs.strip():
        return Request(inputs)
    if not isinstance(inputs, list) or not inputs:
        raise BadJobError("inputs must be a text that is not empty, or a list of messages")
    # A caller must not be able to name the server's files as media.
    if not all(isinstance(message, Mapping) and isinstance(message.get("content"), str) for message in inputs):
        raise BadJobError("each of the messages in inputs needs a role, and a content that is text")
    return Request(messages=inputs)
