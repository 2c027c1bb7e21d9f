"""The `cubind` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from cubind import Error, __version__
from cubind._cli.bench import bench
from cubind._cli.cache import cache
from cubind._cli.check import check
from cubind._cli.demo import demo
from cubind._cli.doctor import doctor
from cubind._cli.inspect import inspect
from cubind._cli.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (doctor, demo, inspect, check, tune, bench):
    app.command()(command)
app.add_typer(cache)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cubind {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """GPU kernels, compiled at run time, as first-class ops."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 after an error, or with 2 after a mistake in the command line."""
    try:
        app(arguments, prog_name="cubind")
    except (Error, OSError) as error:
        message = str(error)
    except MemoryError as error:
        message = f"the host is out of memory ({error}); use smaller arrays"
    except ModuleNotFoundError as error:
        if error.name not in ("jax", "jaxlib"):
            raise
        message = "this command needs JAX; install it with: pip install 'cubind[jax]'"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(1)
