"""Turns settings into flags, and lays out `--help` in groups."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from elastic_mpi.config import values
from elastic_mpi.config.settings import (
    DEFINITIONS,
    Settings,
    default_in_words,
    flag_of,
    opposite_of,
    read,
)

Callback = Callable[..., Any]


class SettingOption(click.Option):
    """The flag for one setting. Its value stays raw, or `None`, for `Settings.load` to read."""

    def __init__(self, declarations: list[str], *, group: str, **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose help lists many flags under the headings of their settings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = self.get_params(ctx)
        has_many = sum(isinstance(parameter, SettingOption) for parameter in parameters) > 5
        groups: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in parameters:
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                heading = "Options"
                if has_many and isinstance(parameter, SettingOption):
                    heading = parameter.group
                groups.setdefault(heading, []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """The click type of a flag that is not a setting, but whose value is written like one."""

    def __init__(self, kind: values.Kind) -> None:
        self.kind = kind
        self.name = kind.metavar

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return read(self.kind, param.opts[0] if param else self.name, value)


def settings_options(*names: str, default_file: bool = True) -> Callable[[Callback], Callback]:
    """Give a command the flags of these settings, and pass it `settings` in their place.

    `default_file=False` leaves `settings.scheduler_file` as `None` if the user named none.
    """
    chosen = [name for name in DEFINITIONS if name in names]
    if unknown := set(names) - set(chosen):
        raise KeyError(f"not settings: {sorted(unknown)}")

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def with_settings(*args: Any, **kwargs: Any) -> Any:
            given = {name: kwargs.pop(name) for name in chosen}
            if given.get("sections"):  # Two flags are two spans, not the bounds of one.
                given["sections"] = [(span,) for span in given["sections"]]
            settings = Settings.load(**{name: raw for name, raw in given.items() if raw != ()})
            if default_file and "scheduler_file" in chosen:
                settings = with_default_file(settings)
            return callback(*args, settings=settings, **kwargs)

        for name in reversed(chosen):
            _option(name)(with_settings)
        return with_settings

    return decorate


def repeated_flags(command: click.Command, arguments: list[str]) -> list[str]:
    """List the flags that are given more than once, of which click silently keeps the last."""
    context = click.Context(command, resilient_parsing=True, **command.context_settings)
    uses = Counter(command.make_parser(context).parse_args(list(arguments))[2])
    return [
        "/".join([max(option.opts, key=len), *option.secondary_opts])
        for option, count in uses.items()
        if count > 1 and isinstance(option, click.Option) and not option.multiple
    ]


def with_default_file(settings: Settings) -> Settings:
    path = settings.scheduler_file or Path("scheduler.json").absolute()
    return dataclasses.replace(settings, scheduler_file=path)


def _option(name: str) -> Callable[[Callback], Callback]:
    definition = DEFINITIONS[name]
    if name == "scheduler_address":
        return click.argument(name, metavar="[ADDRESS]", required=False)
    default = default_in_words(name)
    common: dict[str, Any] = {
        "cls": SettingOption,
        "group": definition.group,
        "help": definition.help + (f"  [default: {default}]" if default else ""),
    }
    if definition.kind is values.SWITCH:
        return click.option(f"{flag_of(name)}/{opposite_of(name)}", name, default=None, **common)
    kind = definition.kind
    return click.option(flag_of(name), name, metavar=kind.metavar, multiple=kind.repeats, **common)
