"""The command line. Commands import what they need when they run, so that --help is instant."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from pydarknet import __version__
from pydarknet.cli import accuracy, datasets, legacy, models, running, training
from pydarknet.cli.console import Messages
from pydarknet.errors import DarknetError


@click.group(
    commands=[
        running.detect,
        running.classify,
        running.benchmark,
        training.train,
        accuracy.map_,
        accuracy.valid,
        datasets.check,
        datasets.anchors,
        models.info,
        models.convert,
        models.new,
        models.download,
        legacy.detector,
        legacy.partial,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def pydarknet() -> None:
    """Darknet's own .cfg and .weights files in PyTorch.

    A MODEL is CFG WEIGHTS, or a .pt file, or a catalogue name such as yolov4.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Searching all of torch's objects for garbage is slow, while importing and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    log = logging.getLogger("pydarknet")
    log.handlers = [Messages()]
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    warnings.filterwarnings("ignore", module="PIL")  # Damaged images get our own message.
    if hasattr(sys.stdout, "reconfigure"):  # A name that the terminal cannot show is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = pydarknet.main(arguments, "pydarknet", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = 130
    except (DarknetError, OSError, MemoryError) as error:
        log.error(str(error) or "There is not enough memory.")
        status = 1
    sys.exit(status)
