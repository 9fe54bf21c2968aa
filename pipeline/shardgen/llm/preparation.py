"""From requests to all that an engine needs of them: tokens, pixels and sampling parameters."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from shardgen.caches import Cache
from shardgen.engine.choices import Choices
from shardgen.engine.output import PROMPT_TAIL
from shardgen.engine.output_processor import thinking_markers
from shardgen.errors import BadJobError, InvalidRowError, unfit_options
from shardgen.media.opening import RowMedia
from shardgen.models.loading import LoadedModel
from shardgen.prepare.choices import ChoiceTokens
from shardgen.prepare.preparer import Preparer
from shardgen.prepare.template_options import check_template_options
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.params import CHECKS, GenerationParams, RequestParams
from shardgen.types.prepared import PreparedRequest, SamplingParams
from shardgen.types.request import GenerationRequest

if TYPE_CHECKING:
    from shardgen.engine.grammar import Grammar

CACHED_PARAMS, CACHED_SAMPLINGS = 4096, 256
SAMPLER_FIELDS = [field.name for field in fields(SamplingParams) if field.name in GenerationParams.model_fields]
# These act only on the prompt or the limit. Requests that differ in nothing else are sampled as one group.
NOT_FOR_SAMPLER = {"prompt", "examples", "max_new_tokens", "required_tokens", *GenerationParams.in_group(CHECKS)}

Tokenize = Callable[[Sequence[GenerationRequest], RowMedia], list[PreparedRequest | Failure]]


class Preparation:
    """For the `LLM` and for `shardgen plan`. It is safe on many threads."""

    def __init__(self, loaded: LoadedModel, settings: GeneratorSettings, stores: Stores) -> None:
        self.preparer = Preparer(loaded, settings, stores)
        self.access = self.preparer.visuals.access
        self._loaded, self._markers = loaded, thinking_markers(loaded.tokenizer)
        self._compiled = lru_cache(CACHED_PARAMS)(self._compile)
        self._grammar = lru_cache(CACHED_SAMPLINGS)(self._new_grammar)
        self._samplings: Cache[SamplingParams] = Cache(CACHED_SAMPLINGS)  # each counts as one byte
        self._lock, self._keys = threading.Lock(), itertools.count()

    def sampling(self, params: RequestParams) -> SamplingParams:
        """Raises BadJobError for settings that the model cannot follow."""
        return self._compiled(params)[1]

    def prepare(
        self, requests: Sequence[GenerationRequest], row: RowMedia, tokenize: Tokenize | None = None
    ) -> list[PreparedRequest | Failure]:
        """Each gets a key that no other has. `tokenize` stands in for `Preparer.outcomes`."""
        outcomes: dict[int, PreparedRequest | Failure] = {}
        fit: dict[int, tuple[GenerationRequest, SamplingParams]] = {}
        refusal = self.access.conditions(row)
        for index, request in enumerate(requests):
            try:
                if failure := refusal(request):
                    outcomes[index] = failure
                    continue
                params, sampling = self._compiled(request.params)
                fit[index] = request._replace(params=params, condition=None), sampling
            except InvalidRowError as error:
                outcomes[index] = Failure.of(error)
            except BadJobError as error:
                outcomes[index] = Failure.of(unfit_options(error))
        tokenized = (tokenize or self.preparer.outcomes)([request for request, _ in fit.values()], row)
        for (index, (request, sampling)), outcome in zip(fit.items(), tokenized, strict=True):
            if isinstance(outcome, PreparedRequest):
                outcome = replace(outcome, key=next(self._keys), params=sampling, identity=request.id)
            outcomes[index] = outcome
        return [outcomes[index] for index in range(len(requests))]

    def _compile(self, params: RequestParams) -> tuple[RequestParams, SamplingParams]:
        """A choice's limit is the length of its longest spelling."""
        text = ascii([(name, value) for name, value in params if name not in NOT_FOR_SAMPLER])
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        with self._lock:
            if not (sampling := self._samplings.get(digest)):
                self._samplings.put(digest, sampling := self._new_sampling(params, digest), 1)
        if sampling.choices:
            params = params.model_copy(
                update=dict.fromkeys(("max_new_tokens", "required_tokens"), sampling.choices.limit)
            )
        return params, sampling

    def _new_sampling(self, params: RequestParams, digest: bytes) -> SamplingParams:
        if params.thinking and not self._markers:
            raise BadJobError(
                "thinking (--thinking) cannot apply: the model has neither Qwen's nor Gemma's markers for it"
            )
        if params.template_option:
            check_template_options(params.template_option, self.preparer.template)
        grammar = self._grammar(*params.constraint) if params.constraint else None
        return SamplingParams(
            self._loaded.end_tokens,
            **({} if params.choice else {name: getattr(params, name) for name in SAMPLER_FIELDS}),
            decode=self._loaded.tokenizer.decode,
            markers=self._markers,
            grammar=grammar and grammar.matcher,
            fault=grammar.fault if grammar else None,
            prefix=params.prefix,
            choices=self._choices(self.preparer.choices(params)) if params.choice else None,
            logprobs_top=params.logprobs_top and min(params.logprobs_top, self._loaded.vocabulary_size),
            strips=params.strips,
            digest=digest,
        )

    def _new_grammar(self, kind: str, value: str) -> "Grammar":
        from shardgen.engine.grammar import Grammar

        try:
            return Grammar(kind, value, self._loaded)
        except ValueError as error:
            name = "json_schema (--json-schema)" if kind == "json" else f"the {kind}"
            raise BadJobError(f"{name} cannot be used: {error}") from error

    def _choices(self, choices: ChoiceTokens) -> Choices:
        size, thinks = self._loaded.vocabulary_size, False
        for token in choices.prompt[-PROMPT_TAIL:]:
            thinks = bool(self._markers and self._markers.thinks_after(token, thinks))
        if thinks:
            raise BadJobError("choice (--choice) cannot apply: the model's template starts every answer with thinking")
        if not (ends := [token for token in self._loaded.end_tokens if 0 <= token < size]):
            raise BadJobError("choice (--choice) scores each answer with its end token, and the model declares none")
        if max(max(tokens) for spellings in choices.spellings for tokens in spellings) >= size:
            raise BadJobError(f"a choice (--choice) has tokens outside the model's 0 to {size - 1}")
        return Choices(choices.spellings, [[*ends, *closers] for closers in choices.closers], choices.texts)
