"""The kinds of value that a setting can have, each with the words in which a wrong one is refused."""

import codecs
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, GetCoreSchemaHandler

from shardgen.errors import is_utf8

MAX_ASKS, MAX_CHOICES = 64, 1000


@dataclass(frozen=True)
class Range:
    """Marks a number's allowed range. Any other value is refused with that range."""

    kind: type[int] | type[float]
    low: float
    high: float | None = None
    above: bool = False  # whether `low` itself is left out

    def __str__(self) -> str:
        noun = "a whole number" if self.kind is int else "a number"
        if self.above:
            return f"{noun} above {self.low}" + ("" if self.high is None else f" and up to {self.high}")
        return f"{noun} from {self.low} " + ("up" if self.high is None else f"to {self.high}")

    def check(self, value: Any) -> float | None:
        if value is None:
            return None
        try:
            number = self.kind(str(value))  # through text, so that neither True nor 1.5 passes for an int
        except ValueError:
            number = None
        if (
            number is None
            or (self.above and number == self.low)
            or not self.low <= number <= (2**63 if self.high is None else self.high)
        ):
            raise ValueError(f"must be {self}, not {value!r}")
        return number

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return BeforeValidator(self.check).__get_pydantic_core_schema__(source, handler)


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _encodable(text: str) -> str:
    if not is_utf8(text):
        raise ValueError("is not valid UTF-8")
    return text


def _one_or_more(value: Any) -> Any:
    # Iterating over a table gives its columns' names, or its rows, which would then be taken for paths.
    if isinstance(value, Mapping) or any(hasattr(type(value), name) for name in ("columns", "column_names")):
        raise ValueError(
            f"must name files, and not be a {type(value).__name__}; save it as Parquet, or use Generator.generate_table"
        )
    if isinstance(value, list | tuple) and not value:
        raise ValueError("must name at least one file, folder or glob")
    return _listed(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _host(name: str) -> str:
    if not re.fullmatch(r"([\w.*-]+|\[[0-9A-Fa-f:]+\])(:\d{1,5})?", name):
        raise ValueError("must be a host such as cdn.example.com, *.example.com or 10.0.0.5:8080, and not a URL")
    return name.lower()


def _header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII text")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, UnicodeError):
        raise ValueError(f"must be an encoding such as utf-8, cp1250 or shift_jis, not {name!r:.40}") from None


def _device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(all|0|[1-9]\d?))?", name):
        raise ValueError(f"must be auto, cpu, cuda, cuda:N or cuda:all, not {name!r}")
    return name


def parse_options(value: Any) -> Any:
    """`KEY=VALUE` texts as a mapping. A value is JSON, or else plain text."""
    if not isinstance(value, str | list | tuple):
        return value
    options: dict[str, Any] = {}
    for pair in [value] if isinstance(value, str) else value:
        key, equals, text = str(pair).partition("=")
        if not key or not equals:
            raise ValueError(f"must be KEY=VALUE, not {pair!r}")
        try:
            parsed = json.loads(text)
        except ValueError:
            parsed = text
        if options.setdefault(key, parsed) != parsed:
            raise ValueError(f"has {key} twice, as {options[key]!r:.40} and {parsed!r:.40}; give it once")
    return options


def parse_asks(value: Any) -> Any:
    """`NAME=TEMPLATE` texts, or a mapping from names to templates or tables, as a mapping to tables."""
    if isinstance(value, str | list | tuple):
        pairs = [str(text).partition("=") for text in _listed(value)]
        for name, equals, _ in pairs:
            if not equals:
                raise ValueError(f"must be NAME=TEMPLATE, not {name!r:.60}")
        items = [(name.strip(), template) for name, _, template in pairs]
    elif isinstance(value, Mapping):
        items = list(value.items())
    else:
        return value
    if len(items) > MAX_ASKS:
        raise ValueError(f"has {len(items)} prompts, and the limit is {MAX_ASKS}")
    seen = {"text"}  # generated_text is taken. Some readers ignore a column name's case
    for name, _ in items:
        if not re.fullmatch(r"\w[\w-]{0,63}", str(name)):
            raise ValueError(f"needs a NAME of letters, digits and underscores before the =, not {name!r:.60}")
        if name.lower() in seen:
            raise ValueError(f"cannot have the name {name}, as the column generated_{name} is taken")
        seen.add(name.lower())
    return {name: {"prompt_template": ask} if isinstance(ask, str) else ask for name, ask in items}


def parse_extension(text: str) -> str:
    if not re.fullmatch(r"\.?\w[\w.-]{0,30}", text):
        raise ValueError(f"must be a file's extension, such as txt, not {text!r:.60}")
    return text.removeprefix(".")


def page_ranges(text: str) -> list[range]:
    """From pages such as 1-3,7,10-, which count from 1."""
    ranges = []
    for piece in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?", piece)
        if found:
            ranges.append(range(int(found[1]), int(found[3] or (10**9 if found[2] else found[1])) + 1))
        if not found or not ranges[-1] or not ranges[-1].start:
            raise ValueError(f"must be pages from 1, as in 1-3,7,10-, not {text!r:.60}")
    return ranges


def _pages(value: Any) -> Any:
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    page_ranges(text)
    return "".join(text.split())


def _split(value: Any) -> Any:
    try:
        return value if value == "scenes" else Range(float, 0.1, 86400).check(value)
    except ValueError:
        raise ValueError(f"must be scenes, or seconds from 0.1 to 86400, not {value!r:.60}") from None


def _endpoint(text: str) -> str:
    """The address is never repeated in an error, as it may hold a password."""
    if re.match(r"\s*\w+://[^/?#]*@", text):
        raise ValueError("must hold no login; put the key in SHARDGEN_API_KEY")
    with suppress(ValueError):
        if (url := urlsplit(text.strip())).scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=re.sub("(/chat)?(/completions)?/*$", "", url.path), fragment="").geturl()
    raise ValueError("must be a URL such as http://localhost:8000/v1")


def _worker_number(value: Any) -> Any:
    try:
        return value if value == "auto" else Range(int, 1, 4096).check(value)
    except ValueError as error:
        raise ValueError(str(error).replace("must be", "must be auto or")) from None


def _short_text(text: str) -> str:
    if not 0 < len(text) <= 1000:
        raise ValueError("must have from 1 to 1000 characters")
    return text


def _choices(texts: tuple[str, ...]) -> tuple[str, ...]:
    if not 0 < len(texts) <= MAX_CHOICES:
        raise ValueError(f"must list from 1 to {MAX_CHOICES} answers, not {len(texts)}")
    for text, count in Counter(text.strip() for text in texts).items():
        if count > 1:
            raise ValueError(f"has {text!r:.60} more than once")
    return texts


def _file_text(name: str | os.PathLike[str]) -> str:
    try:
        data = Path(name).read_bytes()
        return data.decode(json.detect_encoding(data))  # Windows writes byte-order marks, and UTF-16
    except OSError as error:
        raise ValueError(f"names a file that cannot be read, {name}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"names a file that is not UTF-8 text, {name}; save it as UTF-8") from None


def read_json_file(value: Any) -> Any:
    """Any value but a file's name is returned as it is."""
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        return json.loads(_file_text(value))
    except json.JSONDecodeError as error:
        raise ValueError(f"names a file that is not JSON, {value}: {error}") from None


def _read_schema(value: Any) -> Any:
    """It may also be a pydantic class."""
    return value.model_json_schema() if hasattr(value, "model_json_schema") else read_json_file(value)


def _read_lines(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        value = [line.strip() for line in re.split("[\r\n]", _file_text(value).rstrip("\x1a")) if line.strip()]
    if isinstance(value, list | tuple) and not value:
        raise ValueError("has no templates; write one on each line")
    return value


Encodable = Annotated[str, AfterValidator(_encodable)]
Text = Annotated[Encodable, AfterValidator(_not_blank)]
PathText = Annotated[Text, BeforeValidator(_path_text)]
NotEmpty = BeforeValidator(_one_or_more)
Repeatable = BeforeValidator(_listed)
Asks = Annotated[dict[str, dict[str, Any]], BeforeValidator(parse_asks)]
Extension = Annotated[str, AfterValidator(parse_extension)]
Encoding = Annotated[Text, AfterValidator(_encoding)]
Device = Annotated[str, AfterValidator(_device_name)]
HeaderValue = Annotated[Text, AfterValidator(_header_value)]
Host = Annotated[str, AfterValidator(_host)]
Options = Annotated[dict[str, Any], BeforeValidator(parse_options)]
Schema = Annotated[dict[str, Any] | None, BeforeValidator(_read_schema)]
Lines = Annotated[tuple[Text, ...] | None, BeforeValidator(_read_lines)]
StopString = Annotated[Encodable, AfterValidator(_short_text)]
ChoiceTexts = Annotated[tuple[Annotated[Text, AfterValidator(_short_text)], ...], AfterValidator(_choices)]
WorkerCount = Annotated[int | Literal["auto"] | None, BeforeValidator(_worker_number)]
Pages = Annotated[str | None, BeforeValidator(_pages)]
Splitting = Annotated[float | Literal["scenes"] | None, BeforeValidator(_split)]
Endpoint = Annotated[Text, AfterValidator(_endpoint)]
