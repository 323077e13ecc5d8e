"""Runs the `elastic-mpi` command: finds the verb, runs it, and turns an error into one message."""

from __future__ import annotations

import difflib
import sys
from importlib import import_module
from typing import Any, NoReturn

from elastic_mpi.cli.verbs import VERBS
from elastic_mpi.errors import CRLF_ADVICE, ElasticMPIError
from elastic_mpi.launch.exit_file import note_exit
from elastic_mpi.site.checks import refusal
from elastic_mpi.site.processes.hash_seed import restart_if_needed

INTERRUPTED = 130


def main() -> NoReturn:
    arguments = sys.argv[1:]
    verb = _verb_of(arguments)
    if verb in (None, "coordinator"):
        restart_if_needed()
    code = run(arguments)
    if verb is None:
        note_exit(code)
    sys.exit(code)


def _verb_of(arguments: list[str]) -> str | None:
    return arguments[0] if arguments and arguments[0] in VERBS else None


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit code."""
    # At the top of the file, every rank would import it both before and after its restart.
    import click

    verb = _verb_of(arguments)
    name = f"elastic-mpi {verb}" if verb else "elastic-mpi"
    try:
        _refuse_carriage_returns(arguments)
        if verb is None and arguments:
            _refuse_misspelt_verb(arguments[0])
        command = _load(VERBS[verb][0] if verb else "section:command")
        # These are set on the command, because click keeps the help flag of its first context.
        command.context_settings.update(help_option_names=["-h", "--help"], max_content_width=100)
        own_arguments = arguments[1:] if verb else arguments
        _warn_of_repeated_flags(command, own_arguments)
        code = command.main(own_arguments, prog_name=name, standalone_mode=False)
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except click.UsageError as error:
        problem = f"{error.format_message()} See '{name} --help'."
    except (click.ClickException, ElasticMPIError) as error:
        problem = str(error)
    else:
        return code if isinstance(code, int) else 0
    if verb in (None, "doctor"):  # These two run on every rank.
        return refusal.refuse_once(problem)
    return refusal.refuse(problem)


def _load(target: str) -> Any:
    module, attribute = target.split(":")
    return getattr(import_module(f"elastic_mpi.cli.{module}"), attribute)


def _warn_of_repeated_flags(command: Any, arguments: list[str]) -> None:
    from elastic_mpi.cli.options import repeated_flags
    from elastic_mpi.config.settings import repeated_flag_warning

    if refusal.rank_and_size()[0] == 0:
        for flag in repeated_flags(command, arguments):
            print(f"elastic-mpi: {repeated_flag_warning(flag)}", file=sys.stderr)


def _refuse_carriage_returns(arguments: list[str]) -> None:
    # A CRLF line end sticks to the line's last word, also where a backslash should continue it.
    if arguments and arguments[-1].endswith("\r"):
        raise ElasticMPIError(f"The argument {arguments[-1]!r} {CRLF_ADVICE}.")


def _refuse_misspelt_verb(word: str) -> None:
    if word.startswith("-") or ":" in word:
        return
    close = difflib.get_close_matches(word, VERBS, n=1)
    advice = f"Did you mean '{close[0]}'?" if close else "See 'elastic-mpi --help'."
    raise ElasticMPIError(
        f"{word!r} is neither a command nor an address like tcp://node12:8786. {advice}"
    )
