"""The command line: registers the commands and turns errors into messages."""

import atexit
import gc
import pkgutil
import sys
from importlib import import_module

import typer

from hwmon import __version__, commands
from hwmon.console import report_error
from hwmon.errors import HwmonError

# What follows the first plain argument belongs to the watched program, even without `--`.
TAKE_A_PROGRAM = ("record", "run", "sandbox")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hwmon {__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )

    @app.callback()
    def root(
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
    ) -> None:
        """Learn how each function of a program touches memory, and flag programs that deviate."""

    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = getattr(import_module(f"hwmon.commands.{name}"), "command", None)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        elif command:
            settings = {"allow_interspersed_args": name not in TAKE_A_PROGRAM}
            app.command(name, context_settings=settings)(command)
    return app


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # PyTorch may load it, and it lists all that it finds uncollected
        gc.freeze()


def main() -> None:
    # Imports make many objects and no garbage. Searching them, also at exit, took a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    try:
        build_app()(prog_name="hwmon")
    except (HwmonError, OSError) as error:
        report_error(error)
        sys.exit(2)
