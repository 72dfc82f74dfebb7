"""The `nnunet-ext` command. Each subcommand parses, calls one public function and prints.

Subcommands import that function when they run, so that `--help` never waits for NumPy.
"""

import atexit
import gc
import logging
import sys
from typing import Annotated

import typer

from nnunet_ext.cli import cohorts, inference, rules, scoring, study, submission, subtypes, training
from nnunet_ext.cli.output import print_problems
from nnunet_ext.errors import InputError, Problem, UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (study, training, cohorts, subtypes, inference, rules, scoring):
    app.add_typer(group.commands)
app.add_typer(submission.commands, name="submit")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print("nnunet-ext", metadata.version("nnunet-ext"))
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Brain-tumour MRI segmentation with nnU-Net v2. For research, not diagnosis."""


def _skip_final_collection() -> None:
    """Collecting torch's objects adds half a second to the exit. But Triton reports its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some input failed, and 2 on wrong usage."""
    atexit.register(_skip_final_collection)
    log, handler = logging.getLogger("nnunet_ext"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        app(arguments, prog_name="nnunet-ext")
    except InputError as error:
        print_problems(error.problems)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        print_problems([Problem.of(error)])
        sys.exit(1)
    finally:
        log.removeHandler(handler)
