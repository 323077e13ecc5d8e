"""Defines scripts/benchmark, which has a subcommand for each table of docs/benchmarks.md."""

from importlib import import_module

import click

NAMES = ["headline", "compare", "shuffles", "gigabytes", "sweeps", "observing", "patches", "scale"]


class Benchmarks(click.Group):
    """Imports only the chosen benchmark, since another's libraries would add to its figures."""

    def list_commands(self, context):
        return NAMES

    def get_command(self, context, name):
        return import_module(f"benchmarks.{name}").main if name in NAMES else None


@click.group(cls=Benchmarks)
def main():
    """Measure elastic-mpi on this machine, and print a Markdown table.

    All traffic stays on loopback. Use an idle machine.
    """


if __name__ == "__main__":
    main(prog_name="scripts/benchmark")
