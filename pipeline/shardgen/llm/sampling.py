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
from shardgen.llm.remarks import without_effect
from shardgen.models.loading import LoadedModel
from shardgen.prepare.choices import ChoiceTokens
from shardgen.prepare.preparer import Preparer, prefix_of
from shardgen.records import Request, options_of
from shardgen.settings import SAMPLING_SETTINGS, AskSettings, GeneratorSettings, merged, validate

if TYPE_CHECKING:
    from shardgen.engine.grammar import JsonGrammar

CACHED_GRAMMARS = 256


class Sampling(NamedTuple):
    params: SamplingParams
    output_processor: OutputProcessor
    remarks: tuple[str, ...] = ()


class Samplings:
    """Making one raises BadJobError for settings that the model cannot follow. It is safe on many threads."""

    def __init__(self, settings: GeneratorSettings, loaded: LoadedModel, preparer: Preparer) -> None:
        self._loaded, self._markers = loaded, thinking_markers(loaded.tokenizer)
        if settings.thinking and not self._markers:
            raise BadJobError(
                "thinking (--thinking) cannot apply: the model has neither Qwen's nor Gemma's markers for it"
            )
        self._values = {name: value for name, value in settings if name in AskSettings.model_fields}
        self._grammar = lru_cache(CACHED_GRAMMARS)(self._compiled)
        self.asks = {name: self._of(own, preparer.asks[name].choices, name) for name, own in settings.asks.items()}
        self.default = self._of(settings, preparer.choices, "")

    def checked(self, request: Request | InvalidRowError) -> tuple[Request | InvalidRowError, Sampling | None]:
        """Returns the request with its own sampling if it has options, or else why those are wrong."""
        if not (isinstance(request, Request) and (options := options_of(request))):
            return request, None
        try:
            with row_guard("bad_value", "the request's options cannot be read"):
                return request, self._with_options(options)
        except InvalidRowError as error:
            return InvalidRowError(error.cause, str(error)), None

    def _with_options(self, options: dict[str, Any]) -> Sampling:
        if "response_format" in options:
            options["json_schema"] = _schema_of(options.pop("response_format"))
        try:
            settings = validate(AskSettings, merged(self._values, options) | {"choice": self._values["choice"]})
            params, grammar = self._params(settings, repr(sorted(options.items())))
        except ValueError as error:
            raise InvalidRowError("bad_value", f"the request's options cannot be followed: {error}") from None
        params = replace(params, choices=self.default.params.choices)
        remarks = (
            f"a request's {name} has no effect {why}" for name, why in without_effect([settings], options).items()
        )
        return Sampling(
            params, self.default.output_processor.for_request(params, grammar and grammar.fault), (*remarks,)
        )

    def _of(self, settings: GeneratorSettings, choices: ChoiceTokens | None, label: str) -> Sampling:
        try:
            params, grammar = self._params(settings, label)
        except ValueError as error:
            raise BadJobError(str(error)) from error
        params = replace(params, choices=self._choices(choices)) if choices else params
        texts = prefix_of(settings), choices.texts if choices else (), settings.sample_extras
        return Sampling(params, OutputProcessor(self._loaded.tokenizer, params, grammar and grammar.fault, *texts))

    def _params(self, settings: GeneratorSettings, label: str) -> tuple[SamplingParams, Any]:
        """With its `JsonGrammar`, if it has one."""
        grammar = None if settings.json_schema is None else self._grammar(json.dumps(settings.json_schema))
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

    def _compiled(self, schema: str) -> "JsonGrammar":
        from shardgen.engine.grammar import JsonGrammar

        try:
            return JsonGrammar(json.loads(schema), self._loaded)
        except ValueError as error:
            raise ValueError(f"json_schema (--json-schema) cannot be used: {error}") from error

    def _choices(self, choices: ChoiceTokens) -> Choices:
        size, thinks = self._loaded.vocabulary_size, False
        for token in choices.prompt[-PROMPT_TAIL:]:
            thinks = bool(self._markers and self._markers.thinks_after(token, thinks))
        if thinks:
            raise BadJobError("choice (--choice) cannot apply: the model's template starts every answer with thinking")
        if not (ends := [token for token in self._loaded.end_tokens if 0 <= token < size]):
            raise BadJobError("choice (--choice) scores each answer with its end token, and the model declares none")
        if max(map(max, choices.tokens)) >= size:
            raise BadJobError(f"a choice (--choice) has tokens outside the model's 0 to {size - 1}")
        return Choices(choices.tokens, ends)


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
