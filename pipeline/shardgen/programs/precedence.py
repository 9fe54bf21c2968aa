"""Which generation setting wins: the job's, the ask's, the row's or a retry's."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from shardgen.errors import BadJobError, InvalidRowError, row_guard, unfit_options
from shardgen.programs.conversation import example_turns
from shardgen.settings import GeneratorSettings, JobSpec
from shardgen.types.fields import validate
from shardgen.types.params import MAX_TOKENS, REQUEST_OPTIONS, GenerationParams, RequestParams

CACHED = 4096  # sets of options


def resolve(
    job: GenerationParams,
    ask: Mapping[str, Any] = {},
    options: Mapping[str, Any] = {},
    overridden: Collection[str] = (),
    retry_limit: int = 0,
    redraws: bool = False,
) -> RequestParams:
    """An ask beats the job. A row's options beat both, unless they are `overridden`. Raises InvalidRowError.

    A row's own token limit replaces the job's, and caps an ask's. A retry raises any limit but the row's own.
    `redraws` is for an attempt after the first.
    """
    changes = {name: value for name, value in options.items() if name not in overridden}
    row_limit = changes.pop("max_new_tokens", None)
    is_completion, continues = (bool(changes.pop(name, False)) for name in ("is_completion", "continue_final_message"))
    constraint = None
    if "response_format" in changes:
        changes["json_schema"] = _schema_of(changes.pop("response_format"))
    if "structured_outputs" in changes:
        constraint = _constraint_of(changes.pop("structured_outputs"))
        if changes.get("json_schema") is not None:
            raise InvalidRowError("bad_value", "the request constrains its answer twice; leave response_format out")
        changes["json_schema"] = {}  # so that it meets the same rules as a schema
    base = GenerationParams(**job.merged(ask))
    try:
        params = validate(GenerationParams, base.merged(changes) | {"choice": base.choice})
    except BadJobError as error:
        raise unfit_options(error) from None
    if constraint is None and params.json_schema is not None:
        constraint = "json", json.dumps(params.json_schema)

    limit = row_limit if row_limit and "max_new_tokens" not in ask else params.max_new_tokens
    resolved: dict[str, Any] = {
        "required_tokens": min(limit, row_limit or limit),
        "max_new_tokens": min(max(limit, retry_limit), row_limit or MAX_TOKENS),
        "temperature": params.retry_temperature if redraws else params.temperature,
        "constraint": constraint,
        "raw": params.raw or is_completion,
        "continue_final_message": continues,
        # Where the answer goes on from the request's own text, the space between them is part of it.
        "strips": not (is_completion or continues) and (constraint is None or constraint[0] == "json"),
    }
    return RequestParams.model_construct(**dict(params) | resolved)


class Precedence:
    """`resolve` for one job or call. Rows with the same options get the same object. Safe on many threads."""

    def __init__(
        self, settings: GeneratorSettings, overridden: Collection[str] = (), retry_limits: Mapping[str, int] = {}
    ) -> None:
        asks = settings.asks

        def resolved(name: str, options: str, redraws: bool = False) -> RequestParams:
            return resolve(settings, asks[name], json.loads(options), overridden, retry_limits.get(name, 0), redraws)

        self._resolved = lru_cache(CACHED)(resolved)
        self.defaults = {name: resolved(name, "{}") for name in asks}  # by the ask's name
        for params in self.defaults.values():
            if params.examples:
                example_turns(params)  # raises if they are malformed

    @property
    def expected(self) -> list[RequestParams]:
        """What most requests will have."""
        may_redraw = any(params.may_redraw for params in self.defaults.values())
        redrawn = (self.of(name, {}, True) for name in self.defaults if may_redraw)
        return [*self.defaults.values(), *redrawn]

    def of(self, name: str, options: Mapping[str, Any], redraws: bool = False) -> RequestParams:
        if not (options or redraws):
            return self.defaults[name]
        with row_guard("bad_value", "the request's options cannot be read"):
            return self._resolved(name, json.dumps(options, default=_plain), redraws)


def overridden_options(spec: JobSpec) -> dict[str, str]:
    """Maps each option of OpenAI lines that a job's flag overrides to that flag. A default value counts too."""
    if spec.ask:
        return dict.fromkeys(REQUEST_OPTIONS, "ask")
    given = {name: name for name in REQUEST_OPTIONS if name in spec.model_fields_set}
    if "logprobs" in given and not spec.logprobs:
        given["top_logprobs"] = "logprobs"
    if spec.json_schema is not None:
        given |= dict.fromkeys(("response_format", "structured_outputs"), "json_schema")
    if spec.choice:
        given |= {name: "choice" for name in REQUEST_OPTIONS if "logprobs" not in name}
    return given


def _plain(value: Any) -> Any:
    """Such as NumPy's numbers."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _constraint_of(outputs: Any) -> tuple[str, str]:
    """Of vLLM's `structured_outputs`."""
    pairs = outputs.items() if isinstance(outputs, dict) else ()
    given = {key: value for key, value in pairs if value is not None and value is not False}
    kind, value = next(iter(given.items()), ("", None))
    if len(given) != 1 or kind not in ("json", "json_object", "choice", "regex"):
        raise InvalidRowError(
            "option_unsupported",
            f"structured_outputs takes one of json, json_object, choice and regex, not {', '.join(given) or 'none'}",
        )
    if kind == "choice" and not isinstance(value, list):
        raise InvalidRowError("bad_value", "the request's choice must be a list of texts")
    if kind == "json_object":
        return "json", '{"type": "object"}'
    return kind, value if kind == "json" and isinstance(value, str) else json.dumps(value)


def _schema_of(form: Any) -> dict[str, Any] | None:
    """Of a `response_format`. It must be the schema itself, as a text would be taken for the name of a file."""
    kind = form.get("type") if isinstance(form, Mapping) else None
    if kind in ("text", "json_object"):
        return {"type": "object"} if kind == "json_object" else None
    if kind != "json_schema":
        raise InvalidRowError("bad_value", "response_format must be an object of type text, json_object or json_schema")
    holder = form.get("json_schema", form)  # the Responses API has no such level
    if not (isinstance(holder, Mapping) and isinstance(schema := holder.get("schema"), Mapping)):
        raise InvalidRowError("bad_value", "response_format needs its schema as an object, in json_schema.schema")
    return dict(schema)
