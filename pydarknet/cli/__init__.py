"""The command line. Commands import what they need when they run, so that --help is instant."""

import atexit
import gc
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from pydarknet import __version__
from pydarknet.cli import accuracy, datasets, legacy, legacy_flags, models, running, training
from pydarknet.cli.console import Messages, is_leader
from pydarknet.errors import DarknetError
from pydarknet.model import importing
from pydarknet.util import interrupts, urls

_INTERRUPTED = 130
_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|not enough memory|bad_alloc")
"""Matches the messages of torch's out-of-memory errors, which are plain RuntimeErrors."""


@click.group(
    commands=[
        running.detect,
        running.classify,
        running.benchmark,
        training.train,
        accuracy.map_,
        accuracy.compare,
        accuracy.valid,
        datasets.check,
        datasets.anchors,
        datasets.dataset,
        models.info,
        models.convert,
        models.new,
        models.download,
        legacy.detector,
        legacy.classifier,
        legacy.partial,
        legacy.darknet_detect,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="FILE",
    help="Import a Python file that defines section types. It may be repeated.",
)
def pydarknet(imports: Sequence[str]) -> None:
    """Darknet's own .cfg and .weights files in PyTorch.

    A MODEL is CFG WEIGHTS, a .pt or .onnx file, a run's backup folder, or a catalogue name such as
    yolov4. DATA is a .data file, a data.yaml, a COCO .json, a TensorFlow CSV, CVAT's XML,
    Roboflow's _classes.csv, or a folder of those, of VOC XML, of labelme JSON, of labels or of
    classes.
    """
    for path in imports:
        importing.import_sections(path)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command line, and exit."""
    _set_up_process()
    # Given a list, click does not expand wildcards on Windows, so they work as they do elsewhere.
    arguments = legacy_flags.rearranged(sys.argv[1:] if arguments is None else arguments)
    try:
        with interrupts.like_ctrl_c():
            status = pydarknet.main(arguments, "pydarknet", standalone_mode=False)
    except click.ClickException as error:
        text = io.StringIO()
        error.show(text)
        click.echo(_without_secrets(text.getvalue(), arguments), err=True, nl=False)
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        status = _INTERRUPTED
        atexit.register(_abandon_stalled_videos)
    except Exception as error:
        message = _message_for(error, imported=legacy_flags.split_imports(arguments)[0])
        if message is None:
            raise
        logging.getLogger("pydarknet").error(_without_secrets(message, arguments))
        status = 1
    sys.exit(status)


def _message_for(error: Exception, imported: Sequence[str]) -> str | None:
    """What to tell the user about an error, or None if it is a bug of ours."""
    is_torchs = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    if isinstance(error, MemoryError) or is_torchs:
        return "There is not enough memory. Try a smaller --size."
    if isinstance(error, DarknetError):
        return str(error)
    if in_own_code := importing.explain(error, imported):
        return in_own_code
    return str(error) if isinstance(error, OSError) else None


def _abandon_stalled_videos() -> None:
    """End an interrupted command at once, where Python would wait for a stalled camera."""
    readers = sys.modules.get("pydarknet.media.readers")
    if readers and readers.are_running():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(_INTERRUPTED)


def _without_secrets(message: str, arguments: Sequence[str]) -> str:
    """Hide the secrets in any URL argument, such as a camera's, that an error message repeats."""
    for url in filter(urls.is_url, arguments):
        for spelling in (url, str(Path(url))):
            message = message.replace(spelling, urls.safe_name(url))
    return message


def _skip_last_collection() -> None:
    """Leave objects uncollected at exit, unless Triton is loaded, which would call them leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _set_up_process() -> None:
    """Set up garbage collection, logging and output, which a library must leave to its caller."""
    # Searching all of torch's objects for garbage is slow, while importing and at exit.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    log = logging.getLogger("pydarknet")
    log.handlers = [Messages()]
    log.setLevel(logging.INFO if is_leader() else logging.ERROR)
    # Damaged images get our own message.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    warnings.filterwarnings("ignore", module="PIL")
    if hasattr(sys.stdout, "reconfigure"):  # A name that the terminal cannot show is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
