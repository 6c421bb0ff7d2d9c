"""The `tenor` command. Each subcommand imports torch only once it needs it."""

import errno
import os
import sys
import warnings
from contextlib import suppress
from typing import Annotated, Any

import typer

from tenor.cli import corpus, prompts, rate
from tenor.cli.demo import demo
from tenor.cli.describe import inspect, methods, presets
from tenor.cli.evaluate import evaluate, judge
from tenor.cli.export import export
from tenor.cli.generate import generate
from tenor.cli.serve import serve
from tenor.cli.sweep import sweep
from tenor.cli.train import train
from tenor.runtime.errors import TenorError, TenorWarning
from tenor.runtime.logging import printable
from tenor.runtime.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, train, generate, inspect, methods, presets, evaluate, sweep, judge, export, serve):
    app.command()(command)
app.add_typer(corpus.app, name="corpus")
app.add_typer(prompts.app, name="prompts")
app.add_typer(rate.app, name="rate")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tenor {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Steer a Hugging Face language model toward a voice, a sentiment or a topic, without changing the model."""


def main(arguments: list[str] | None = None) -> None:
    # The libraries' own chatter would bury Tenor's messages. Their download bars stay on a terminal.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", TenorWarning)
        warnings.showwarning = _show_warning
        try:
            try:
                app(arguments, prog_name="tenor")
            finally:
                sys.stdout.flush()
        except TenorError as error:
            _fail(str(error))
        except RuntimeError as error:
            # By name, since importing torch would slow every command's start.
            if type(error).__name__ != "OutOfMemoryError":
                raise
            _fail("The GPU ran out of memory. Try --quantize nf4, --device balanced, or a smaller --batch-size.")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            # Python would try what is left in the buffer again as it exits.
            with suppress(OSError):
                sys.stdout.close()
            _fail(
                f"Cannot write {error.filename or 'the output'}: {error.strerror}. Make room, or choose another place."
            )


def _fail(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"Warning: {printable(str(message))}", file=sys.stderr)
