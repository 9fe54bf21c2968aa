"""Flags, variables and job files, all derived from the settings' own fields."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from shardgen.errors import BadJobError, suggestion
from shardgen.settings import GROUPS, KEY_VARIABLE, JobSpec
from shardgen.types.fields import MAIN, Settings, flag
from shardgen.values import Range, parse_asks, parse_options

VARIABLE_PREFIX = "SHARDGEN_"
REQUIRED = ("input", "output", "model")


class Command(click.Command):
    """Refuses an option that is given twice with different values, of which click would keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        twins: list[click.Parameter] = [
            click.Option(
                [str(one.name), "/".join([one.opts[0], *one.secondary_opts]), *one.opts[1:]],
                multiple=True,
                is_flag=one.is_flag or None,
            )
            for one in options
        ]
        given = click.Command(None, params=twins).make_parser(ctx).parse_args(list(args))[0]
        for option in options:
            values = given.get(str(option.name))
            if not option.multiple and isinstance(values, list) and len(distinct := list(dict.fromkeys(values))) > 1:
                first, second = (f"{value!r:.60}" for value in distinct[:2])
                hint = (
                    " For several prompts, give --ask NAME=PROMPT for each."
                    if str(option.name).startswith("prompt")
                    else ""
                )
                problem = f"{option.opts[-1]} is given twice, as {first} and {second}; give only the one that you mean."
                raise click.UsageError(problem + hint, ctx)
        return super().parse_args(ctx, args)


class GroupedCommand(Command):
    """Shows `--help` in sections. Options that are not settings go in the first."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {param.name: record for param in self.get_params(ctx) if (record := param.get_help_record(ctx))}
        groups = {title: [records.pop(name) for name in settings_in(title) if name in records] for title in GROUPS}
        groups[MAIN] += records.values()
        for title in filter(groups.get, groups):
            with formatter.section(title):
                formatter.write_dl(groups[title])


def settings_in(group: str) -> list[str]:
    """Those that are required come first."""
    return sorted(JobSpec.in_group(group), key=lambda name: REQUIRED.index(name) if name in REQUIRED else len(REQUIRED))


def flags_for(kind: type[Settings], without: Collection[str] = ()) -> list[click.Parameter]:
    """Values stay text and default to None here: the settings validate them, wherever they came from."""
    options: list[click.Parameter] = []
    for name, field in kind.model_fields.items():
        if name in without:
            continue
        if field.annotation in (bool, bool | None):
            options.append(click.Option([f"{flag(name)}/--no-{flag(name)[2:]}"], default=None, help=field.description))
            continue
        about = kind.about(name)
        metavar = about["metavar"] or ("N" if any(isinstance(mark, Range) for mark in field.metadata) else "TEXT")
        if get_origin(field.annotation) is Literal:
            metavar = "|".join(get_args(field.annotation))
        has_default = field.default and not field.is_required() and "Default:" not in str(field.description)
        shown = f" Default: {field.default}." if has_default else ""
        options.append(
            click.Option(
                [flag(name)],
                multiple="repeatable" in about["tags"],
                metavar=metavar,
                help=f"{field.description}{shown}",
            )
        )
    return options


def gather(job_file: str | None, environment: Mapping[str, str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Raw values. Flags beat variables, which beat the file; options and asks do so key by key."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    values: dict[str, Any] = {}
    for layer in (_read_job_file(job_file) if job_file else {}, _read_variables(environment), given):
        for name in layer.keys() & {"processor_option", "template_option"}:
            try:
                layer[name] = values.get(name, {}) | parse_options(layer[name])
            except ValueError as error:
                raise BadJobError(f"{name} {error}") from None
            except TypeError:
                raise BadJobError(f"{name} must be KEY=VALUE, not {layer[name]!r}") from None
        if "ask" in layer and "ask" in values:
            with suppress(ValueError, TypeError, AttributeError):  # the settings say what is wrong with them
                layer["ask"] = _merged_asks(parse_asks(values["ask"]), parse_asks(layer["ask"]))
        values |= layer
    return values


def _merged_asks(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """A new prompt replaces the old one, and keeps its other settings."""
    merged = dict(below)
    for name, ask in above.items():
        replaced = ("prompt", "prompt_template") if ask.keys() & {"prompt", "prompt_template"} else ()
        merged[name] = {key: value for key, value in below.get(name, {}).items() if key not in replaced} | ask
    return merged


def _read_job_file(name: str) -> dict[str, Any]:
    try:
        data = Path(name).read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))  # Windows writes byte-order marks, and UTF-16
    except OSError as error:
        raise BadJobError(f"cannot read job file {name}: {error.strerror}") from error
    except UnicodeError as error:
        raise BadJobError(f"job file {name} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise BadJobError(f"job file {name} is not valid TOML: {error}") from error


def _read_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {"worker_index": index} if (index := environment.get("JOB_COMPLETION_INDEX")) else {}
    for variable, text in environment.items():
        name = variable.removeprefix(VARIABLE_PREFIX).lower()
        # Kubernetes sets the last kind for every Service whose name starts with "shardgen".
        if not variable.startswith(VARIABLE_PREFIX) or not text or re.search(r"(^|_)(service|port)(_|$)", name):
            continue
        if variable == KEY_VARIABLE:  # it is no setting, so that it cannot reach a log or another process's command
            continue
        if name in JobSpec.model_fields:
            values[name] = text
            if name in JobSpec.tagged("repeatable") and text.lstrip().startswith(("[", "{")):
                with suppress(ValueError):  # a glob may start with a bracket too
                    values[name] = json.loads(text)
        elif hint := suggestion(name.upper(), [known.upper() for known in JobSpec.model_fields], cutoff=0.75):
            raise BadJobError(f"unknown variable {variable}{hint.replace('mean ', f'mean {VARIABLE_PREFIX}')}")
        else:
            click.echo(f"shardgen: {variable} is not a setting, and is not used", err=True)
    return values
