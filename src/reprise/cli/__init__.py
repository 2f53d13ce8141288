"""The `reprise` command: one file for each subcommand."""

import logging
import sys

from cyclopts import App

from reprise.cli.analyze import analyze
from reprise.cli.bench import bench
from reprise.cli.cache import cache
from reprise.cli.chat import chat
from reprise.cli.launch_line import translate
from reprise.cli.serve import serve
from reprise.cli.simulate import simulate
from reprise.cli.top import top
from reprise.errors import InvalidValue, ModelError
from reprise.tiers.store import StoreError
from reprise.version import __version__

app = App(
    name="reprise",
    help="""An LLM server that never computes the same prefix twice.

Start with `reprise serve HuggingFaceTB/SmolLM2-360M-Instruct`. Every command has a `--help`.""",
    version=__version__,
)
app.command(serve)
app.command(chat)
app.command(analyze)
app.command(top)
app.command(cache)
app.command(bench)
app.command(simulate)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("reprise").setLevel(logging.INFO)
    try:
        arguments = sys.argv[1:]
        app(["serve", *translate(arguments[1:])] if arguments[:1] == ["serve"] else arguments)
    except (InvalidValue, ModelError, StoreError) as error:
        message = str(error)
        if isinstance(error, InvalidValue) and error.field and error.field.islower():
            flag = "--" + error.field.replace("_", "-")
            message = (
                message.replace(error.field, flag, 1)
                if message.startswith(error.field)
                else message
            )
        sys.exit(f"reprise: {message}")
