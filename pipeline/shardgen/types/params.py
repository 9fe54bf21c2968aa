"""The one list of generation settings. Flags, `[ask.NAME]` keys, requests' options and keywords all derive from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import model_validator

from shardgen.types.examples import Examples
from shardgen.types.fields import MAIN, Settings, setting
from shardgen.values import ChoiceTexts, Encodable, Options, Range, Repeatable, Schema, StopString, Text

MAX_TOKENS = 2**24
CHECKS = "Checks and attempts"
MAX_SAMPLES, MAX_TOP_LOGPROBS = 128, 20  # as in OpenAI's API
PROMPT, SAMPLING, FORM = "Prompt", "Sampling and stopping", "Form of the answer"  # sections of `--help`


class GenerationParams(Settings):
    """How to ask and how to answer. The sampler gets each field that `SamplingParams` has too."""

    prompt: Text | None = setting(
        None, MAIN, "Literal prompt for every row. With --prompt-column, only for its blanks.", "private"
    )
    system: Encodable | None = setting(None, PROMPT, "System text for rows that have none.", "private")
    answer_prefix: Text | None = setting(
        None, PROMPT, "Start every answer with this text, and let the model go on from it.", "private"
    )
    examples: Examples = setting(
        None, PROMPT, "JSON file with messages, and any media, that go before each row's.", "private", metavar="FILE"
    )
    raw: bool = setting(False, PROMPT, "Send prompts with no chat template, and parse their special tokens.")
    media_placeholders: bool | None = setting(
        None,
        PROMPT,
        "Whether each <image>, <video> or <audio> in a text marks media's place. Default: where the row has such.",
    )
    template_option: Options = setting(
        {}, PROMPT, "A variable of the chat template, with a JSON value.", "repeatable", metavar="KEY=VALUE"
    )
    thinking: bool = setting(False, PROMPT, "Let the model think first. Its thinking goes to `reasoning`.")
    max_new_tokens: Annotated[int, Range(int, 1, MAX_TOKENS)] = setting(
        512, MAIN, "Token limit for rows that have none of their own."
    )

    temperature: Annotated[float, Range(float, 0, 100)] = setting(
        0, SAMPLING, "Sample at this temperature; 0 is greedy.", "option", "draws"
    )
    top_k: Annotated[int, Range(int, 0)] = setting(
        0, SAMPLING, "Sample from the K most likely tokens; 0 keeps all.", "option", "draws", metavar="K"
    )
    top_p: Annotated[float, Range(float, 0, 1, above=True)] = setting(
        1, SAMPLING, "Sample from the most likely tokens whose probabilities add up to this.", "option", "draws"
    )
    min_p: Annotated[float, Range(float, 0, 1)] = setting(
        0, SAMPLING, "Sample from the tokens with at least this share of the best one's probability.", "option", "draws"
    )
    # A far smaller one would make the logits infinite.
    repetition_penalty: Annotated[float, Range(float, 0.001, 100)] = setting(
        1, SAMPLING, "Above 1, tokens that are in the prompt or the answer so far become less likely.", "option"
    )
    presence_penalty: Annotated[float, Range(float, -2, 2)] = setting(
        0, SAMPLING, "Subtract this from the logit of each token that is in the answer so far.", "option"
    )
    frequency_penalty: Annotated[float, Range(float, -2, 2)] = setting(
        0, SAMPLING, "Subtract this from a token's logit for each time that it is in the answer so far.", "option"
    )
    seed: Annotated[int, Range(int, 0, 2**63)] = setting(
        0, SAMPLING, "With a row's id, this fixes its random draws.", "option", "draws"
    )
    stop: Annotated[tuple[StopString, ...], Repeatable] = setting(
        (), SAMPLING, "End an answer before this text.", "option", "repeatable"
    )
    stop_loops: bool = setting(False, SAMPLING, "End an answer that repeats itself, as truncated.")

    json_schema: Schema = setting(
        None, FORM, "File with a JSON schema that every answer must follow.", "private", metavar="FILE"
    )
    choice: Annotated[ChoiceTexts | None, Repeatable] = setting(
        None,
        FORM,
        "Answer with the likeliest of these texts, and give each one's probability.",
        "private",
        "repeatable",
    )
    n: Annotated[int, Range(int, 1, MAX_SAMPLES)] = setting(
        1, FORM, "Samples for each row. Above 1, it needs --temperature.", "option"
    )
    logprobs: bool = setting(
        False, FORM, "Give the log probability of each answer, and of each of its tokens.", "option"
    )
    top_logprobs: Annotated[int, Range(int, 0, MAX_TOP_LOGPROBS)] = setting(
        0, FORM, "Also give the K likeliest tokens at each place. It implies --logprobs.", "option", metavar="K"
    )

    require: Text | None = setting(None, CHECKS, "Reject an answer unless this expression is true.", metavar="EXPR")
    reject: Annotated[tuple[Text, ...], Repeatable] = setting(
        (), CHECKS, "Reject an answer in which this regular expression is found.", "repeatable", metavar="REGEX"
    )
    attempts: Annotated[int, Range(int, 1, 100)] = setting(
        1, CHECKS, "Ask up to this many times for an answer that is rejected, truncated or empty."
    )
    retry_temperature: Annotated[float, Range(float, 0, 100, above=True)] = setting(
        0.7, CHECKS, "The temperature of each attempt after the first."
    )

    @property
    def may_redraw(self) -> bool:
        """Whether there can be a second attempt, in this run or under --retry-failed."""
        return bool(self.attempts > 1 or self.require or self.reject)

    @property
    def logprobs_top(self) -> int | None:
        """How many of the likeliest tokens go with each log probability. None if those are off."""
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def prefix(self) -> str:
        """What the prompt gets of `answer_prefix`. A final space belongs to the next token, so the model writes it."""
        return (self.answer_prefix or "").rstrip(" ")

    def merged(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns its generation settings with these changes. A choice and a generated answer replace each other."""
        values = {name: getattr(self, name) for name in GenerationParams.model_fields}
        if changes.get("choice") is not None:
            values |= {"json_schema": None, "n": 1, "thinking": False}
        elif changes.get("json_schema") is not None:
            values["choice"] = None
        if changes.get("logprobs") is False:
            values["top_logprobs"] = 0
        return values | dict(changes)

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if getattr(self, "ask", None):  # each ask is checked with its own settings
            return self
        others = {"thinking": self.thinking, "json_schema": self.json_schema is not None, "n": self.n > 1}
        if self.choice and (other := next(filter(others.get, others), None)):
            raise ValueError(f"choice scores its answers and generates nothing, so it cannot be used with {other}")
        if self.n > 1 and not self.temperature:
            raise ValueError(
                f"n (--n) is {self.n}, but greedy decoding gives the same answer each time; set a temperature above 0"
            )
        return self

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.answer_prefix and (self.thinking or self.json_schema is not None):
            other = "thinking" if self.thinking else "json_schema"
            raise ValueError(f"answer_prefix and {other} both decide how an answer starts; choose one")
        if self.raw and self.system:
            raise ValueError("system needs the chat template, which raw turns off; write it into the prompt")
        if self.raw and self.examples:
            raise ValueError("examples need the chat template, which raw turns off; write them into the prompt")
        if self.raw and self.template_option:
            raise ValueError("template_option needs the chat template, which raw turns off")
        if self.raw and self.media_placeholders:
            raise ValueError("with raw, a prompt holds the model's own placeholders; leave media_placeholders out")
        return self


class RequestParams(GenerationParams):
    """The settings of one request, after `resolve` has applied all precedence.

    Requests share these, and caches key on the object. Comparing values would miss the order of a schema's keys.
    """

    required_tokens: int  # that the context must have room for. A retry's higher max_new_tokens yields to the context
    constraint: tuple[str, str] | None = None  # as `Grammar` takes it
    continue_final_message: bool = False
    strips: bool = True  # whether white space is taken from the answer's ends

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


# What an OpenAI line or a `Request` may set. The last two are their ways to give a `json_schema`.
REQUEST_OPTIONS = (*GenerationParams.tagged("option"), "response_format", "structured_outputs")
