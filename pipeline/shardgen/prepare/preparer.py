"""Turning a request into tokens and pixels with the model's own chat template and processor."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import torch

from shardgen.errors import BadJobError, InvalidRowError, JobError, describe, is_out_of_memory, row_guard
from shardgen.kernels.device import pixels_as, staged
from shardgen.media.limits import MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN
from shardgen.media.modalities import MODEL_MODALITIES
from shardgen.media.opening import NOTHING_READY, RowMedia
from shardgen.models.loading import LoadedModel
from shardgen.prepare.chat_template import ChatTemplate, require_rendered
from shardgen.prepare.choices import ChoiceTokens, choice_tokens
from shardgen.prepare.control import ControlTokens
from shardgen.prepare.splicing import spliced
from shardgen.prepare.tokens import encode_text
from shardgen.prepare.visuals import VisualLoader, Visuals
from shardgen.settings import GeneratorSettings
from shardgen.stores.location import Stores
from shardgen.types.answer import Failure
from shardgen.types.conversation import Conversation, FilledTemplate, Turn
from shardgen.types.media import MediaRef
from shardgen.types.params import MAX_TOKENS, GenerationParams, RequestParams
from shardgen.types.prepared import PreparedRequest
from shardgen.types.request import GenerationRequest

PER_TOKEN_TENSORS = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")
NO_PROMPTS = "this model only transcribes, and takes no prompt; give names and terms to expect with --system"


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
    hears: bool

    @classmethod
    def of(cls, loaded: LoadedModel) -> "ModelInputs":
        limits = loaded.end_tokens, loaded.context_length, loaded.vocabulary_size, loaded.hears
        return cls(loaded.processor, loaded.tokenizer, loaded.model.dtype, loaded.model.device, *limits)


@dataclass
class Processed:
    """What requests about the same media share, so that it is decoded and processed once."""

    media: Sequence[MediaRef] = ()
    visuals: Visuals | None = None
    first: tuple[PreparedRequest, Callable[[], list[int]]] | None = None  # with its tokens before the processor
    may_load: bool = True


class MediaNeededError(JobError):
    """A follow-up cannot be made from what is at hand. It is no fault of its row."""


class Preparer:
    """Makes a `PreparedRequest` from a `GenerationRequest`. Safe on many threads."""

    def __init__(self, model: LoadedModel | ModelInputs, settings: GeneratorSettings, stores: Stores) -> None:
        """Of the settings, it uses those for media."""
        self._loaded = loaded = ModelInputs.of(model) if isinstance(model, LoadedModel) else model
        self._processor, self._tokenizer = loaded.processor, loaded.tokenizer
        self._device, self._dtype = loaded.device, loaded.dtype
        self.takes_media = self._processor is not self._tokenizer
        self.visuals = VisualLoader(self._processor, settings, stores, loaded.hears)
        owners = (self._processor, self._tokenizer)
        templated = next((owner for owner in owners if getattr(owner, "chat_template", None)), None)
        self.template = str(templated.chat_template) if templated else ""
        self._chat = ChatTemplate(self._processor, templated) if templated else None
        self._control = ControlTokens(self._processor, self._tokenizer, self.template, loaded.end_tokens)
        self._max_characters = min(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * (loaded.context_length or MAX_TOKENS))
        self._special = frozenset(self._tokenizer.added_tokens_decoder)
        names = (str(getattr(self._processor, f"{kind}_token", None) or "") for kind in MODEL_MODALITIES)
        self._placeholders = [self._tokenizer.convert_tokens_to_ids(name) for name in names if name]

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

    @property
    def takes_prompts(self) -> bool:
        """A transcriber's template has no place for the user's text."""
        return self._chat is None or self._chat.has_user_text or not self._loaded.hears

    def choices(self, params: GenerationParams) -> ChoiceTokens:
        prompt, gap = "?\n", ""
        if self._chat is not None and not params.raw:
            turns = [Turn(role, ["Yes"]) for role in ("user", "assistant", "user")]
            try:
                prompt, answered = (self._render(Conversation.of(params.system, *turns[:n]), params) for n in (1, 3))
            except Exception as error:
                raise BadJobError(f"with these settings even a trial request fails: {describe(error)}") from error
            # Some templates put a space before an answer, and leave it for the model to write.
            gap = found[1] if (found := re.match(rf"{re.escape(prompt)}(\s*)Yes", answered)) else ""
        if prefix := params.prefix:
            prompt, gap = prompt + self._control.shield([prefix])[0], (params.answer_prefix or "")[len(prefix) :]

        def encode(text: str) -> list[int]:
            processor = self._control.processor_for(text)
            return encode_text(getattr(processor, "tokenizer", processor), text, False)

        return choice_tokens(encode, lambda text: self._control.shield([text])[0], prompt, gap, params.choice or ())

    def outcomes(
        self, requests: Sequence[GenerationRequest], row: RowMedia = NOTHING_READY, processed: Processed | None = None
    ) -> list[PreparedRequest | Failure]:
        """For each request, it prepared or else why it cannot be. Neighbours with the same media share its tensors."""
        outcomes, processed = list[PreparedRequest | Failure](), processed or Processed()
        for request in requests:
            if (media := request.conversation.media()) and media != processed.media:
                processed = Processed(media, may_load=processed.may_load)
            try:
                outcomes.append(self.prepare(request, row, processed))
            except InvalidRowError as error:
                outcomes.append(Failure.of(error))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                outcomes.append(Failure("out_of_memory", f"out of memory while decoding its media ({describe(error)})"))
        return outcomes

    def at_hand(self, earlier: tuple[GenerationRequest, PreparedRequest] | None) -> Processed:
        """With this, `outcomes` opens no media. It takes the earlier request's, or raises MediaNeededError."""
        if not earlier:
            return Processed(may_load=False)
        request, prepared = earlier
        plain = cache(lambda: self._tokenizer_of(*self._text(request.conversation, request.params))())
        return Processed(request.conversation.media(), None, (prepared, plain), may_load=False)

    def prepare(
        self, request: GenerationRequest, row: RowMedia = NOTHING_READY, processed: Processed | None = None
    ) -> PreparedRequest:
        params, context = request.params, self._loaded.context_length
        with row_guard("processor_error", "the model's template or processor refused it"):
            if request.tensors is None:
                prepared = self._from_conversation(request.conversation, params, row, processed or Processed())
            elif params.answer_prefix:
                raise InvalidRowError("bad_value", "answer_prefix cannot be added to a request made from tensors")
            else:
                prepared = self._from_tensors(request.tensors, params.max_new_tokens, visuals=1)
        if context is None or prepared.length + params.max_new_tokens <= context:
            return prepared
        if prepared.length + params.required_tokens <= context:
            return replace(prepared, max_new_tokens=context - prepared.length)
        room, advice = ("the longest choice's", "") if params.choice else ("max_new_tokens", " or lower max_new_tokens")
        raise InvalidRowError(
            "context_length",
            f"the prompt is too long: {prepared.length} tokens plus {room} {params.required_tokens} "
            f"exceed the model's context length of {context}; shorten it{advice}",
        )

    def _from_conversation(
        self, conversation: Conversation, params: RequestParams, row: RowMedia, processed: Processed
    ) -> PreparedRequest:
        limit = params.max_new_tokens
        if (characters := sum(map(len, conversation.texts))) > self._max_characters:
            raise InvalidRowError(
                "too_large",
                f"the prompt is too long: it has {characters:,} characters, and the limit is {self._max_characters:,}",
            )
        if media := conversation.media():
            self.visuals.check(conversation)
        text, complete = self._text(conversation, params)
        processor, tokenize = self._control.processor_for(text), self._tokenizer_of(text, complete)
        if not self.takes_media or (not media and self._text_tensors is not None):
            tokens, zeros = tokenize(), (self._text_tensors if self.takes_media else None) or {}
            per_token = {name: torch.zeros(1, len(tokens), dtype=dtype) for name, dtype in zeros.items()}
            return PreparedRequest(0, self._checked(tokens), limit, {}, per_token)

        def process(**media: Any) -> Mapping[str, Any]:
            media = {"audio": None, **media} if self._loaded.hears else media  # Qwen3-ASR's has no default for it
            return dict(processor(text=[text], add_special_tokens=not complete, return_tensors="pt", **media))

        first = processed.first if media else None
        if first and (same := spliced(first[0], first[1](), tokenize(), self._special, self._placeholders)):
            return replace(same, tokens=self._checked(same.tokens), max_new_tokens=limit)
        if media and not processed.may_load:
            raise MediaNeededError
        visuals = (processed.visuals if media else None) or self.visuals.load(conversation, row)
        tensors, normalisations = self.visuals.process(visuals, process)
        prepared = self._from_tensors(tensors, limit, len(media))
        prepared = replace(prepared, normalisations=normalisations, reads=visuals.reads)
        if media:
            processed.visuals, processed.first = visuals, first or (prepared, tokenize)
        return prepared

    def _text(self, conversation: Conversation, params: RequestParams) -> tuple[str, bool]:
        """The prompt, and whether it has all of its special tokens."""
        if params.raw:
            text = self._raw_text(conversation)
        elif not self.takes_prompts and any(turn.texts for turn in conversation.turns if turn.role == "user"):
            raise InvalidRowError("bad_messages", NO_PROMPTS)
        else:
            text = self._render(shielded := self._control.shielded(conversation), params)
            require_rendered(shielded, text, partial(self._render, params=params), self.template)
        if params.prefix:
            text += self._control.shield([params.prefix])[0]
        # A text model's template writes every special token itself. Some processors' leave BOS to the tokenizer.
        bos, is_templated = self._tokenizer.bos_token, self._chat is not None and not params.raw
        return text, (is_templated and not self.takes_media) or bool(bos and text.startswith(bos))

    def _tokenizer_of(self, text: str, complete: bool) -> Callable[[], list[int]]:
        processor = self._control.processor_for(text)
        return partial(encode_text, getattr(processor, "tokenizer", processor), text, not complete)

    def _render(self, conversation: Conversation, params: GenerationParams) -> str:
        if self._chat is None:
            if [turn.role for turn in conversation.turns] not in (["user"], ["system", "user"]):
                raise InvalidRowError("bad_messages", "the model has no chat template to say who speaks in each turn")
            return "\n\n".join(conversation.texts)
        # transformers warns about a variable that the template does not use.
        thinking = {"enable_thinking": params.thinking} if "enable_thinking" in self.template else {}
        return self._chat.render(conversation, {**params.template_option, **thinking})

    def _raw_text(self, conversation: Conversation) -> str:
        (text,) = conversation.texts
        if isinstance(text, FilledTemplate):  # only the template's own tokens are meant
            pieces = list(text.pieces)
            pieces[1::2] = self._control.shield(pieces[1::2])
            text = "".join(pieces)
        for kind in MODEL_MODALITIES:
            token, count = str(getattr(self._processor, f"{kind}_token", None) or ""), len(conversation.media(kind))
            if self.takes_media and token and text.count(token) != count:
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

    def _from_tensors(self, inputs: Mapping[str, Any], limit: int, visuals: int) -> PreparedRequest:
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
        per_token = per_token if self.takes_media else {}
        return PreparedRequest(0, tokens, limit, media, per_token, visuals=visuals if media else 0)
