"""A job's asks as steps: what each needs of the row and of other answers, and so in which order they run."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import pyarrow as pa
import regex

from shardgen.errors import BadJobError, suggestion
from shardgen.inputs.expressions import METHODS, Expression
from shardgen.inputs.template import Template
from shardgen.types.parsed import parsed_type

# The result columns that a template or an expression may name, with an ask's name after them.
OF_AN_ANSWER = (
    *("generated", "parsed", "status", "reasoning", "logprob", "choice_probs", "choice_mass"),
    *("completion_tokens", "attempts"),
)
MEDIA = "media"
MEDIA_ATTRIBUTES = ("width", "height", "duration")
PART, PART_ATTRIBUTES = "part", ("index", "page", "text", "start", "end")


class Reference(NamedTuple):
    """A name that stands for a part of an answer."""

    ask: str
    column: str  # one of OF_AN_ANSWER
    keys: Sequence[str] = ()  # into `parsed`


@dataclass
class Step:
    name: str
    templates: Sequence[Template] = ()  # several for a prompt pool, and none for the row's own prompt
    when: Expression | None = None
    require: Expression | None = None
    reject: Sequence[Any] = ()  # compiled patterns
    attempts: int = 1
    has_media: bool = True
    follows: str | None = None
    redo: str | None = None
    references: dict[str, Reference] = field(default_factory=dict)  # by the name in its template or its `when`
    checked: dict[str, Reference] = field(default_factory=dict)  # by the name in its `require`
    after: set[str] = field(default_factory=set)  # the asks that it waits for
    needs: set[str] = field(default_factory=set)  # those of them that must be ok
    later: set[str] = field(default_factory=set)  # the asks that wait for it, also through others


class StepGraph:
    """Raises BadJobError for an unknown name, a cycle or a bad expression."""

    def __init__(self, settings: Mapping[str, Any], has_steps: bool = True) -> None:
        """`settings` are a job's or a call's, or those that an output folder has stored."""
        asks = json.loads(stored) if isinstance(stored := settings.get("ask"), str) else stored or {"": {}}
        self._settings = {name: {**settings, **ask} for name, ask in asks.items()}
        self._answers = {f"{column}_{name}": (name, column) for name in asks if name for column in OF_AN_ANSWER}
        self._answers = self._answers if has_steps else {}
        self.where = Expression(text, "where (--where)") if (text := settings.get("where")) else None
        self.named: dict[str, str] = {}  # the input's columns that it uses, each with the setting that names it
        self.in_templates: dict[str, bool] = {}  # those that the model sees, each with whether a row must have it
        self.column_paths: set[tuple[str, ...]] = set()  # as its expressions name them, such as ("meta", "size")
        self.measures_media, self._has_steps = False, has_steps
        self.of_part: set[str] = set()  # those of PART_ATTRIBUTES that it uses
        if self.where and (found := self._references(self.where, None, "where")):
            raise BadJobError(f"where (--where) is decided before any answer, so use an ask's `when` for {min(found)}")
        self.steps = {name: self._step(name, ask) for name, ask in asks.items()}
        try:
            order = list(
                TopologicalSorter({name: sorted(step.after) for name, step in self.steps.items()}).static_order()
            )
        except CycleError as error:
            raise BadJobError(f"the asks wait for each other in a cycle: {', '.join(error.args[1])}") from None
        for name in reversed(order):
            for earlier in self.steps[name].after:
                self.steps[earlier].later |= {name, *self.steps[name].later}
        self.in_order = [self.steps[name] for name in order]
        for step in self.in_order:
            self._check_redo(step)
        self.has_templates = any(step.templates for step in self.in_order)
        self.may_redraw = any(step.attempts > 1 or step.require or step.reject for step in self.in_order)

    @cached_property
    def answer_names(self) -> set[str]:
        """Those that it uses, and that an input's column must therefore not have."""
        used = (name for step in self.in_order for name in (*step.references, *step.checked))
        return {name.partition(".")[0] for name in used} & self._answers.keys()

    def _step(self, name: str, ask: Mapping[str, Any]) -> Step:
        settings, owner = self._settings[name], f" of ask {name}" if name else ""
        when, require = (settings.get(key) and Expression(settings[key], key + owner) for key in ("when", "require"))
        step = Step(name, _templates(name, settings), when, require, _patterns(settings.get("reject") or ()))
        step.attempts, step.has_media = settings.get("attempts") or 1, ask.get("media", True)
        step.follows, step.redo = ask.get("follows"), ask.get("redo")
        for key in ("follows", "redo"):
            if (other := ask.get(key)) and other not in self._settings:
                raise BadJobError(
                    f"ask {name} has {key} = {other!r}, which is no ask{suggestion(other, self._settings)}"
                )
        if step.follows and (keys := [key for key in ("system", "examples", "media") if key in ask]):
            raise BadJobError(f"ask {name} goes on with the conversation of {step.follows}, so it takes no {keys[0]}")
        if step.follows and (settings.get("raw") or self._settings[step.follows].get("raw")):
            raise BadJobError(f"ask {name} follows {step.follows}, which needs the chat template that raw turns off")
        for slot in regex.findall(r"\{(\w+)[\w.?]*\}", (name and settings.get("prompt")) or ""):
            if slot in self._answers:
                raise BadJobError(
                    f"the prompt of ask {name} is sent as it is, but has {{{slot}}}. To insert that answer, call it "
                    f"prompt_template; to send the braces, do so and write {{{{{slot}}}}}"
                )
        setting = "ask" if name else "prompt_pool" if settings.get("prompt_pool") else "prompt_template"
        for template in step.templates:
            for slot in template.columns:
                if reference := self._reference(slot.split("."), name):
                    step.references[slot] = reference
                    step.needs |= (
                        {reference.ask} if slot in template.required and reference.column != "status" else set()
                    )
                elif not self._is_of_part(slot.split(".")):
                    self.named[slot] = setting
                    self.in_templates[slot] = self.in_templates.get(slot, False) or slot in template.required
        conditions = self._references(when, name, "ask") if when else {}
        step.references |= conditions
        step.checked = self._references(require, name, "ask" if name else "require", is_check=True) if require else {}
        step.needs |= {one.ask for one in (*conditions.values(), *step.checked.values()) if one.column != "status"}
        step.needs = (step.needs | {step.follows} if step.follows else step.needs) - {name}
        step.after = {one.ask for one in (*step.references.values(), *step.checked.values())} - {name} | step.needs
        if step.follows == name:
            raise BadJobError(f"ask {name} follows itself, which is a cycle")
        return step

    def _references(
        self, expression: Expression, own: str | None, setting: str, is_check: bool = False
    ) -> dict[str, Reference]:
        """Also notes the columns that it names."""
        found, of_part = {}, [path for path in expression.paths if self._is_of_part(path[:2])]
        for name, *keys in sorted(expression.paths.difference(of_part, [(PART,)] if of_part else [])):
            column = "generated" if name == "generated_text" else name
            if name == MEDIA:
                self.measures_media = True
                if keys and keys[0] not in MEDIA_ATTRIBUTES:
                    raise BadJobError(f"media has no {keys[0]}; it has {', '.join(MEDIA_ATTRIBUTES)}")
            elif is_check and own is not None and column in OF_AN_ANSWER and name not in ("generated", "status"):
                found[name] = self._known(Reference(own, column, keys))._replace(keys=())
            elif reference := self._reference([name, *keys], None if is_check else own):
                found[name] = reference._replace(keys=())
            else:
                self.named.setdefault(name, setting)
                self.column_paths.add((name, *keys))
        return found

    def _is_of_part(self, path: Sequence[str]) -> bool:
        """Notes it, if so. Any other use of that name is a column's."""
        if found := self._has_steps and len(path) == 2 and path[0] == PART and path[1] in PART_ATTRIBUTES:
            self.of_part.add(path[1])
        return found

    def _reference(self, path: Sequence[str], own: str | None) -> Reference | None:
        """An ask cannot use its own answer, so there that name is a column's, as in a job over another's output."""
        ask, column = self._answers.get(path[0], (own, ""))
        return self._known(Reference(ask, column, path[1:])) if column and ask and ask != own else None

    def _known(self, reference: Reference) -> Reference:
        """Raises unless that answer will have such a part."""
        settings, subject = self._settings[reference.ask], f"ask {reference.ask}" if reference.ask else "the job"
        settings = {**settings, "logprobs": settings.get("logprobs") or settings.get("top_logprobs")}
        needed = {"parsed": "json_schema", "logprob": "logprobs", "choice_probs": "choice", "choice_mass": "choice"}
        if (setting := needed.get(reference.column)) and settings.get(setting) in (None, False):
            raise BadJobError(f"{subject} has no {reference.column}, as it has no {setting}")
        if reference.column == "parsed":
            schema = settings["json_schema"]
            kind = parsed_type(json.loads(schema) if isinstance(schema, str) else schema)
            check_keys(f"the schema of {subject}", kind, reference.keys)
        return reference

    def _check_redo(self, step: Step) -> None:
        if not step.redo:
            return
        if step.name != step.redo and step.name not in self.steps[step.redo].later:
            raise BadJobError(f"ask {step.name} has redo = {step.redo!r}, but does not use that answer or follow it")
        if not (step.require or step.reject):
            raise BadJobError(f"ask {step.name} has a redo, but no check; give it a require or a reject")
        if self._settings[step.redo].get("choice"):
            raise BadJobError(f"ask {step.name} cannot redo {step.redo}, as a choice is the same each time")
        step.attempts = max(step.attempts, self.steps[step.redo].attempts)
        if step.attempts == 1:
            raise BadJobError(f"ask {step.name} has a redo, but only one attempt; set its attempts")


def check_keys(subject: str, kind: pa.DataType, keys: Sequence[str]) -> None:
    for key in keys:
        if not pa.types.is_struct(kind) or (key not in kind.names and key in METHODS[dict]):
            break
        if key not in kind.names:
            raise BadJobError(f"{subject} has no {key}; it has {', '.join(kind.names):.300}")
        kind = kind.field(key).type


def _templates(name: str, settings: Mapping[str, Any]) -> list[Template]:
    if name and settings.get("prompt"):
        return [Template.literal(settings["prompt"])]
    if pool := settings.get("prompt_pool"):
        return [Template(text, f"template {index} of --prompt-pool") for index, text in enumerate(pool)]
    if not (text := settings.get("prompt_template")):
        return []
    return [Template(text, f"ask {name}") if name else Template(text)]


def _patterns(texts: Iterable[str]) -> list[Any]:
    try:
        return list(map(regex.compile, texts))
    except regex.error as error:
        raise BadJobError(f"reject (--reject) {error.pattern!s:.200} is not a regular expression: {error}") from None
