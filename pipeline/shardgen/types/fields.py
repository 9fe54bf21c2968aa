"""How a setting is declared. Its flag, its help, its page in the manual and its other uses all come from that."""

import shlex
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from shardgen.errors import BadJobError, suggestion

MAIN = "Main options"
Tag = Literal[
    "repeatable",  # its flag may be given several times
    "private",  # events show only a hash of it
    "option",  # an OpenAI line or a `Request` may set it
    "draws",  # it has no effect on greedy decoding
    "answers",  # it changes results, so it is in a job's fingerprint. Every field of `GenerationParams` is there too
]


def setting(default: Any, group: str, meaning: str, *tags: Tag, metavar: str = "") -> Any:
    """`group` is its section of `--help`."""
    about: dict[str, Any] = {"group": group, "tags": tags, "metavar": metavar}
    return Field(
        default, description=meaning + (" Repeatable." if "repeatable" in tags else ""), json_schema_extra=about
    )


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key}{suggestion(key, cls.model_fields)}")
        return values

    @classmethod
    def about(cls, name: str) -> Mapping[str, Any]:
        """The `group`, `tags` and `metavar` that `setting` was given."""
        return cast(Mapping[str, Any], cls.model_fields[name].json_schema_extra)

    @classmethod
    def tagged(cls, tag: Tag) -> list[str]:
        return [name for name in cls.model_fields if tag in cls.about(name)["tags"]]

    @classmethod
    def in_group(cls, group: str) -> list[str]:
        return [name for name in cls.model_fields if cls.about(name)["group"] == group]


S = TypeVar("S", bound=Settings)


def validate(kind: type[S], values: Mapping[str, Any]) -> S:
    """Settings from raw values, or one plain message that names all that is wrong with them."""
    try:
        return kind(**values)
    except ValidationError as error:
        raise BadJobError("; ".join(map(explain, error.errors()))) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flag(name: str, value: str) -> str:
    return f"{flag(name)} {shlex.quote(value)}"


def as_keyword(name: str, value: str) -> str:
    return f"{name}={value!r}"


def explain(problem: Mapping[str, Any]) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = f"{problem['loc'][0]} ({flag(problem['loc'][0])})"
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "value_error":
        return f"{name} {message}"
    return f"{name}: {message.replace('Input should', 'must')}, not {problem['input']!r}"
