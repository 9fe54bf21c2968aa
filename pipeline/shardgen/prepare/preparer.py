"""Turning a request into tokens and pixels with the model's own chat template and processor."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, partial
from itertools import product
from numbers import Real
from typing import Any

import torch

from shardgen.errors import BadJobError, InvalidRowError, describe, is_out_of_memory, one_line, row_guard
from shardgen.fetch.links import Link
from shardgen.kernels.device import pixels_as, staged
from shardgen.models.loading import LoadedModel
from shardgen.prepare.chat_template import ChatTemplate
from shardgen.prepare.choices import ChoiceTokens, choice_tokens
from shardgen.prepare.control import ControlTokens
from shardgen.prepare.conversation import MEDIA_TYPES, Conversation, build_conversation
from shardgen.prepare.limits import MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN
from shardgen.prepare.media import RowMedia
from shardgen.prepare.parts import TIMES
from shardgen.prepare.splicing import spliced
from shardgen.prepare.template_options import check_template_options
from shardgen.prepare.tokens import encode_text
from shardgen.prepare.visuals import VisualLoader, Visuals
from shardgen.records import (
    MEDIA_FIELDS,
    AskedRequest,
    Failure,
    FilledTemplate,
    Prepared,
    PreparedAsks,
    PreparedRequest,
    RawPrompt,
    Request,
    RowResult,
    answer_key,
    is_missing,
)
from shardgen.settings import MAX_TOKENS, GeneratorSettings
from shardgen.stores.location import Stores

PER_TOKEN_TENSORS = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")
NOTHING_READY = RowMedia()


@dataclass(frozen=True)
class ModelInputs:
    """All that preparation needs to know of a model. It has no weights, so it can be sent to another process."""

    processor: Any
    tokenizer: Any
    dtype: torch.dtype
    device: torch.device
    end_tokens: frozenset[int]
    context_length: int | None
    vocabulary_size: int

    @classmethod
    def of(cls, loaded: LoadedModel) -> "ModelInputs":
        limits = loaded.end_tokens, loaded.context_length, loaded.vocabulary_size
        return cls(loaded.processor, loaded.tokenizer, loaded.model.dtype, loaded.model.device, *limits)


@dataclass
class Processed:
    """What a row's prompts share, so that its media is decoded and processed once."""

    is_asked: bool = False  # whether the prompts are those of `--ask`
    visuals: Visuals | None = None
    first: tuple[PreparedRequest, Callable[[], list[int]]] | None = None  # with its tokens before the processor


class Preparer:
    """Makes a `PreparedRequest` from a `Request`, for the `LLM` and for `shardgen plan`. Safe on many threads."""

    def __init__(
        self, model: LoadedModel | ModelInputs, settings: GeneratorSettings, stores: Stores, retry_limit: int = 0
    ) -> None:
        loaded = ModelInputs.of(model) if isinstance(model, LoadedModel) else model
        self._loaded, self._retry_limit = loaded, retry_limit
        self._processor, self._tokenizer = loaded.processor, loaded.tokenizer
        self._device, self._dtype = loaded.device, loaded.dtype
        self._multimodal = self._processor is not self._tokenizer
        self.visuals = VisualLoader(self._processor, settings, stores)
        owners = (self._processor, self._tokenizer)
        templated = next((owner for owner in owners if getattr(owner, "chat_template", None)), None)
        self._template = str(templated.chat_template) if templated else ""
        self._chat = ChatTemplate(self._processor, templated) if templated else None
        self._control = ControlTokens(self._processor, self._tokenizer, self._template, loaded.end_tokens)
        self._max_characters = min(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * (loaded.context_length or MAX_TOKENS))
        self._special = frozenset(self._tokenizer.added_tokens_decoder)
        names = (str(getattr(self._processor, f"{kind}_token", None) or "") for kind in MEDIA_TYPES)
        self._placeholders = [self._tokenizer.convert_tokens_to_ids(name) for name in names if name]
        self._use(settings)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    @cached_property
    def _text_tensors(self) -> dict[str, torch.dtype] | None:
        """The tensors of zeros that the processor adds to a text's tokens. None if it does more than that.

        Where it does no more, the tokenizer alone is several times as fast.
        """
        for text, add_special_tokens in product(("Is this a text?", " It is.\n"), (False, True)):
            try:
                tensors = dict(self._processor(text=[text], add_special_tokens=add_special_tokens, return_tensors="pt"))
            except Exception:  # some take no text without a picture
                return None
            ids, _ = tensors.pop("input_ids"), tensors.pop("attention_mask", None)
            if ids.tolist() != [encode_text(self._tokenizer, text, add_special_tokens)] or any(
                name not in PER_TOKEN_TENSORS or tensor.shape != ids.shape or tensor.any()
                for name, tensor in tensors.items()
            ):
                return None
        return {name: tensor.dtype for name, tensor in tensors.items()}

    def with_settings(self, settings: GeneratorSettings) -> "Preparer":
        """With other settings for the prompt and for generation."""
        other = copy(self)
        other._use(settings)
        return other

    def _use(self, settings: GeneratorSettings) -> None:
        self._settings = settings
        if settings.template_option:
            check_template_options(settings.template_option, self._template)
        self.asks = {name: self.with_settings(own) for name, own in settings.asks.items()}
        self.choices = self._choices(settings.choice) if settings.choice and not self.asks else None

    def _choices(self, names: Sequence[str]) -> ChoiceTokens:
        settings, prompt, gap = self._settings, "?\n", ""
        if self._chat is not None and not settings.raw:
            turns = [{"role": role, "content": "Yes"} for role in ("user", "assistant", "user")]
            try:
                prompt, answered = (self._render(self.conversation_of(Request(messages=turns[:n]))) for n in (1, 3))
            except Exception as error:
                raise BadJobError(f"with these settings even a trial request fails: {describe(error)}") from error
            # Some templates put a space before an answer, and leave it for the model to write.
            gap = found[1] if (found := re.match(rf"{re.escape(prompt)}(\s*)Yes", answered)) else ""
        if prefix := prefix_of(settings):
            prompt, gap = prompt + self._control.shield([prefix])[0], (settings.answer_prefix or "")[len(prefix) :]

        def encode(text: str) -> list[int]:
            processor = self._control.processor_for(text)
            return encode_text(getattr(processor, "tokenizer", processor), text, False)

        return choice_tokens(encode, lambda text: self._control.shield([text])[0], prompt, gap, names)

    def links_of(self, request: Request) -> list[Link]:
        """What `prepare` needs to have been downloaded. Nothing for a request that it is going to refuse."""
        folder = os.fspath(request.folder)
        if request.tensors is None and (self._settings.allow_host or folder.startswith("http")):
            with suppress(InvalidRowError):
                return self.visuals.links(self.conversation_of(request), request.folder)
        return []

    def conversation_of(self, request: Request) -> Conversation:
        """Of an `AskedRequest`, that of its first prompt."""
        if isinstance(request, AskedRequest):
            name, prompt = next(iter(request.prompts.items()))
            return self.asks[name].conversation_of(request.single(prompt if isinstance(prompt, str) else "?"))
        settings, is_raw = self._settings, isinstance(request.prompt, RawPrompt)
        fills = settings.media_placeholders
        if is_raw or settings.raw or not (fills or self._multimodal):
            fills = False
        return build_conversation(request, settings.prompt, settings.system, fills, settings.ignore_option)

    def outcome(self, key: int, request: Request | InvalidRowError, row: RowMedia = NOTHING_READY) -> Prepared:
        """The prepared request, or the result that says why there is none."""
        if not isinstance(request, AskedRequest):
            return self._outcome(key, request, row, Processed())
        outcomes, processed = {}, Processed(is_asked=True)
        for index, (name, preparer) in enumerate(self.asks.items()):
            if (prompt := request.prompts.get(name)) is not None:
                # The name is in the id, so that two answers to one prompt are two samples.
                single = InvalidRowError(*prompt) if isinstance(prompt, Failure) else request.single(prompt, name)
                outcomes[answer_key(key, index)] = preparer._outcome(answer_key(key, index), single, row, processed)
        return PreparedAsks(outcomes)

    def _outcome(
        self, key: int, request: Request | InvalidRowError, row: RowMedia, processed: Processed
    ) -> PreparedRequest | RowResult:
        try:
            if isinstance(request, InvalidRowError):
                raise request
            return self.prepare(key, request, row, processed)
        except InvalidRowError as error:
            return RowResult(status="invalid", cause=error.cause, error=one_line(str(error)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return RowResult(
                status="oom", cause="out_of_memory", error=f"out of memory while decoding its media ({describe(error)})"
            )

    def prepare(
        self, key: int, request: Request, row: RowMedia = NOTHING_READY, processed: Processed | None = None
    ) -> PreparedRequest:
        settings = self._settings
        with row_guard("processor_error", "the model's template or processor refused it"):
            own_limit = _row_limit(request.max_new_tokens)
            if processed and processed.is_asked and "max_new_tokens" in settings.model_fields_set:
                own_limit = settings.max_new_tokens
            if self.choices:
                own_limit = self.choices.longest + 1
            limit = own_limit or settings.max_new_tokens
            if request.tensors is None:
                prepared = self._from_conversation(key, request, limit, row, processed or Processed())
            elif settings.answer_prefix:
                raise InvalidRowError("bad_value", "answer_prefix cannot be added to a request made from tensors")
            else:
                prepared = self._from_tensors(key, _request_tensors(request), limit, visuals=1)
            if settings.temperature or request.temperature is not None:
                prepared = replace(prepared, identity=str(key if request.id is None else request.id))
        context = self._loaded.context_length
        if context is not None and prepared.length + limit > context:
            room, advice = (
                ("the longest choice's", "") if self.choices else ("max_new_tokens", " or lower max_new_tokens")
            )
            raise InvalidRowError(
                "context_length",
                f"the prompt is too long: {prepared.length} tokens plus {room} {limit} "
                f"exceed the model's context length of {context}; shorten it{advice}",
            )
        if self._retry_limit > limit and not own_limit:
            return replace(prepared, max_new_tokens=min(self._retry_limit, (context or 2**63) - prepared.length))
        return prepared

    def _from_conversation(
        self, key: int, request: Request, limit: int, row: RowMedia, processed: Processed
    ) -> PreparedRequest:
        conversation = self.conversation_of(request)
        is_raw = self._settings.raw or isinstance(request.prompt, RawPrompt)
        if (characters := sum(map(len, conversation.texts))) > self._max_characters:
            raise InvalidRowError(
                "too_large",
                f"the prompt is too long: it has {characters:,} characters, and the limit is {self._max_characters:,}",
            )
        if media := conversation.media():
            self.visuals.check(conversation)
        if is_raw:
            text = self._raw_text(request, conversation)
        else:
            text = self._render(shielded := conversation.shielded(self._control.shield))
            shielded.require_rendered(text, self._render, self._template)
        if prefix := prefix_of(self._settings):
            text += self._control.shield([prefix])[0]
        # A text model's template writes every special token itself. Some processors' leave BOS to the tokenizer.
        bos, is_templated = self._tokenizer.bos_token, self._chat is not None and not is_raw
        complete = (is_templated and not self._multimodal) or bool(bos and text.startswith(bos))
        processor = self._control.processor_for(text)
        tokenize = partial(encode_text, getattr(processor, "tokenizer", processor), text, not complete)
        if not self._multimodal or (not media and self._text_tensors is not None):
            tokens, zeros = tokenize(), (self._text_tensors if self._multimodal else None) or {}
            per_token = {name: torch.zeros(1, len(tokens), dtype=dtype) for name, dtype in zeros.items()}
            return PreparedRequest(key, self._checked(tokens), limit, {}, per_token)

        def process(**media: Any) -> Mapping[str, Any]:
            return dict(processor(text=[text], add_special_tokens=not complete, return_tensors="pt", **media))

        first = processed.first
        if first and (same := spliced(first[0], first[1](), tokenize(), self._special, self._placeholders)):
            return replace(same, key=key, tokens=self._checked(same.tokens), max_new_tokens=limit)
        visuals = processed.visuals = processed.visuals or self.visuals.load(conversation, request.folder, row)
        tensors, normalisations = self.visuals.process(visuals, process)
        prepared = self._from_tensors(key, tensors, limit, len(media))
        prepared = replace(prepared, normalisations=normalisations, reads=visuals.reads)
        processed.first = first or (prepared, tokenize)
        return prepared

    def _render(self, conversation: Conversation) -> str:
        if self._chat is None:
            if [turn.role for turn in conversation.turns] not in (["user"], ["system", "user"]):
                raise InvalidRowError("bad_messages", "the model has no chat template to say who speaks in each turn")
            return "\n\n".join(conversation.texts)
        # transformers warns about a variable that the template does not use.
        thinking = {"enable_thinking": self._settings.thinking} if "enable_thinking" in self._template else {}
        return self._chat.render(conversation, {**self._settings.template_option, **thinking})

    def _raw_text(self, request: Request, conversation: Conversation) -> str:
        if len(conversation.turns) > 1 or len(texts := conversation.texts) != 1 or request.messages:
            raise InvalidRowError(
                "bad_messages", "messages and system texts need the chat template, which --raw and /v1/completions lack"
            )
        text: str = texts[0]
        if isinstance(text, FilledTemplate):  # only the template's own tokens are meant
            pieces = list(text.pieces)
            pieces[1::2] = self._control.shield(pieces[1::2])
            text = "".join(pieces)
        for kind in MEDIA_TYPES:
            token, count = str(getattr(self._processor, f"{kind}_token", None) or ""), len(conversation.media(kind))
            if self._multimodal and token and text.count(token) != count:
                raise InvalidRowError(
                    "bad_value",
                    f"with --raw the prompt needs one {token} for each {kind}: it has {text.count(token)} for {count}",
                )
        return text

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidRowError("missing_value", "the prompt has no tokens")
        # On CUDA a token outside the embedding table would break the context for every other row.
        if min(tokens) < 0 or max(tokens) >= self._loaded.vocabulary_size:
            raise InvalidRowError(
                "bad_value", f"the prompt has tokens outside the model's 0 to {self._loaded.vocabulary_size - 1}"
            )
        return tokens

    def _from_tensors(self, key: int, inputs: Mapping[str, Any], limit: int, visuals: int) -> PreparedRequest:
        tensors = {name: torch.as_tensor(value).cpu() for name, value in inputs.items() if value is not None}
        ids = torch.atleast_2d(tensors.pop("input_ids"))
        if ids.ndim != 2 or len(ids) != 1:
            raise InvalidRowError(
                "bad_value", f"input_ids must hold one conversation, not the shape {tuple(ids.shape)}"
            )
        real = tensors.pop("attention_mask", torch.ones_like(ids)).flatten().bool()
        if ids.is_floating_point() and ids.numel():
            raise InvalidRowError("bad_value", "input_ids must be whole numbers")
        tokens = self._checked(ids[0, real].tolist())
        per_token = {
            name: torch.atleast_2d(tensors.pop(name))[:, real] for name in PER_TOKEN_TENSORS if name in tensors
        }
        # Cast and pinned here, off the engine's thread, so that their copy to a GPU holds nothing up.
        media = {name: staged(pixels_as(tensor, self._dtype), self._device) for name, tensor in tensors.items()}
        per_token = per_token if self._multimodal else {}
        return PreparedRequest(key, tokens, limit, media, per_token, visuals=visuals if media else 0)


def prefix_of(settings: GeneratorSettings) -> str:
    """A space belongs to the token after it, so the model is left to write one at the end."""
    return (settings.answer_prefix or "").rstrip(" ")


def _row_limit(value: Any) -> int | None:
    if is_missing(value):
        return None
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}(\.0)?\s*", value):  # from a CSV, where 1.000 is unclear
        value = float(value)
    if (
        isinstance(value, bool)
        or not isinstance(value, Real | Decimal)
        or not 1 <= float(value) <= MAX_TOKENS
        or float(value) % 1
    ):
        raise InvalidRowError(
            "bad_value", f"max_new_tokens must be a whole number from 1 to {MAX_TOKENS}, not {value!r:.40}"
        )
    return int(float(value))


def _request_tensors(request: Request) -> Mapping[str, Any]:
    if any(getattr(request, name) is not None for name in ("prompt", "messages", "system", *MEDIA_FIELDS, *TIMES)):
        raise InvalidRowError("bad_value", "a request made from tensors cannot also have text or media")
    if not isinstance(request.tensors, Mapping) or "input_ids" not in request.tensors:
        raise InvalidRowError("bad_value", "the request's tensors have no input_ids")
    return request.tensors
