"""From settings to sampling parameters: those of a job, of each named answer, and of a request that has its own."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from shardgen.engine.choices import Choices
from shardgen.engine.output import PROMPT_TAIL, SamplingParams
from shardgen.engine.output_processor import OutputProcessor, thinking_markers
from shardgen.errors import BadJobError, InvalidRowError, row_guard
from shardgen.models.loading import LoadedModel
from shardgen.prepare.choices import ChoiceTokens
from shardgen.prepare.preparer import Preparer, prefix_of
from shardgen.records import RawPrompt, Request, options_of
from shardgen.settings import SAMPLING_SETTINGS, AskSettings, GeneratorSettings, merged, validate

if TYPE_CHECKING:
    from shardgen.engine.grammar import Grammar

CACHED = 256  # grammars, and sets of options
Constraint = tuple[str, str]  # as `Grammar` takes it


class Sampling(NamedTuple):
    params: SamplingParams
    output_processor: OutputProcessor


class Samplings:
    """Making one raises BadJobError for settings that the model cannot follow. It is safe on many threads."""

    def __init__(self, settings: GeneratorSettings, loaded: LoadedModel, preparer: Preparer) -> None:
        self._loaded, self._markers = loaded, thinking_markers(loaded.tokenizer)
        if settings.thinking and not self._markers:
            raise BadJobError(
                "thinking (--thinking) cannot apply: the model has neither Qwen's nor Gemma's markers for it"
            )
        self._values = {name: value for name, value in settings if name in AskSettings.model_fields}
        self._grammar, self._sampling = lru_cache(CACHED)(self._compiled), lru_cache(CACHED)(self._with_options)
        self.asks = {name: self._of(own, preparer.asks[name].choices, name) for name, own in settings.asks.items()}
        self.default = self._of(settings, preparer.choices, "")

    def checked(self, request: Request | InvalidRowError) -> tuple[Request | InvalidRowError, Sampling | None]:
        """Returns the request with its own sampling if it has options, or else why those are wrong."""
        if not isinstance(request, Request):
            return request, None
        # The answer goes on from the request's own text, so the space between them is part of it.
        goes_on = isinstance(request.prompt, RawPrompt) or bool(request.continue_final_message)
        if not ((options := options_of(request)) or goes_on):
            return request, None
        try:
            with row_guard("bad_value", "the request's options cannot be read"):
                return request, self._sampling(json.dumps(options, default=_plain), goes_on)
        except InvalidRowError as error:
            return InvalidRowError(error.cause, str(error)), None

    def _with_options(self, text: str, goes_on: bool) -> Sampling:
        options, constraint = json.loads(text), None
        if "response_format" in options:
            options["json_schema"] = _schema_of(options.pop("response_format"))
        if "structured_outputs" in options:
            constraint = _constraint_of(options.pop("structured_outputs"))
            if options.get("json_schema") is not None:
                raise InvalidRowError("bad_value", "the request constrains its answer twice; leave response_format out")
            options["json_schema"] = {}  # so that it meets the same rules as a schema
        try:
            settings = validate(AskSettings, merged(self._values, options) | {"choice": self._values["choice"]})
            params, grammar = self._params(settings, text, constraint)
        except ValueError as error:
            raise InvalidRowError("bad_value", f"the request's options cannot be followed: {error}") from None
        strips = not goes_on and (constraint is None or constraint[0] == "json")
        params = replace(params, choices=self.default.params.choices, strips=strips)
        return Sampling(params, self.default.output_processor.for_request(params, grammar and grammar.fault))

    def _of(self, settings: GeneratorSettings, choices: ChoiceTokens | None, label: str) -> Sampling:
        try:
            params, grammar = self._params(settings, label)
        except ValueError as error:
            raise BadJobError(str(error)) from error
        params = replace(params, choices=self._choices(choices)) if choices else params
        texts = prefix_of(settings), choices.texts if choices else (), settings.sample_extras
        return Sampling(params, OutputProcessor(self._loaded.tokenizer, params, grammar and grammar.fault, *texts))

    def _params(
        self, settings: GeneratorSettings, label: str, constraint: Constraint | None = None
    ) -> tuple[SamplingParams, Any]:
        """With its `Grammar`, if it has one."""
        if constraint is None and settings.json_schema is not None:
            constraint = "json", json.dumps(settings.json_schema)
        grammar = self._grammar(*constraint) if constraint else None
        top = settings.logprobs_top and min(settings.logprobs_top, self._loaded.vocabulary_size)
        params = SamplingParams(
            self._loaded.end_tokens,
            **{name: getattr(settings, name) for name in SAMPLING_SETTINGS if not settings.choice},
            decode=self._loaded.tokenizer.decode,
            markers=self._markers,
            may_think=settings.thinking,
            grammar=grammar and grammar.matcher,
            drafts=settings.drafter != "none",
            n=settings.n,
            logprobs=top,
            label=label,
        )
        return params, grammar

    def _compiled(self, kind: str, value: str) -> "Grammar":
        from shardgen.engine.grammar import Grammar

        try:
            return Grammar(kind, value, self._loaded)
        except ValueError as error:
            name = "json_schema (--json-schema)" if kind == "json" else f"the {kind}"
            raise ValueError(f"{name} cannot be used: {error}") from error

    def _choices(self, choices: ChoiceTokens) -> Choices:
        size, thinks = self._loaded.vocabulary_size, False
        for token in choices.prompt[-PROMPT_TAIL:]:
            thinks = bool(self._markers and self._markers.thinks_after(token, thinks))
        if thinks:
            raise BadJobError("choice (--choice) cannot apply: the model's template starts every answer with thinking")
        if not (ends := [token for token in self._loaded.end_tokens if 0 <= token < size]):
            raise BadJobError("choice (--choice) scores each answer with its end token, and the model declares none")
        if max(max(tokens) for own in choices.spellings for tokens in own) >= size:
            raise BadJobError(f"a choice (--choice) has tokens outside the model's 0 to {size - 1}")
        return Choices(choices.spellings, [[*ends, *closers] for closers in choices.closers])


def _plain(value: Any) -> Any:
    """Such as NumPy's numbers."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _constraint_of(outputs: Any) -> Constraint:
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
