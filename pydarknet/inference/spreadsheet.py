"""`detect --csv`: a row for each detection, written as the job goes."""

import codecs
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydarknet.inference.detections import Detections
from pydarknet.inference.outputs import Sink, track_ids_of
from pydarknet.util import csv_text, files, replacing, writing

COLUMNS = "source frame time clock class score left top right bottom track".split()
OUR_CSV = replacing.starting_like(
    rb"(\xef\xbb\xbf)?" + ",".join(COLUMNS).encode() + rb"\r?\n", "a CSV of ours"
)


@contextmanager
def csv_file(path: files.PathLike, appends: bool) -> Iterator[Sink]:
    """A sink for a CSV file, or standard output for `-`. If it `appends`, earlier rows stay."""
    if str(path) == "-":
        print(csv_text.lines([COLUMNS]), end="", flush=True)
        yield lambda found: print(csv_text.lines(_rows(found)), end="", flush=True)
        return

    def write(data: bytes) -> None:
        with files.reporting(path, "write"):
            while data:
                data = data[file.write(data) :]

    with ExitStack() as stack:
        is_continued = appends and os.path.isfile(path) and os.path.getsize(path) > 0
        replacing.check(path, OUR_CSV)
        target = path if is_continued else writing.in_place(path, OUR_CSV)
        with files.reporting(path, "write"):
            file = stack.enter_context(open(target, "ab" if is_continued else "wb", buffering=0))
        if not is_continued:
            write(
                codecs.BOM_UTF8 + csv_text.encoded([COLUMNS])
            )  # The mark tells Excel that it is UTF-8.
        elif not files.last_bytes(path).endswith(b"\n"):
            write(b"\r\n")  # A full disk cut the last row short.
        yield lambda found: write(csv_text.encoded(_rows(found)))


def _rows(found: Detections) -> Iterator[list[object]]:
    time = None if found.time is None else round(found.time, 3)
    clock = found.clock and found.clock.replace(tzinfo=None).isoformat(" ", "milliseconds")
    source = csv_text.as_text(found.source or "")
    for (name, score, box, _), track_id in itertools.zip_longest(found, track_ids_of(found)):
        edges = [round(edge, 1) for edge in box]
        yield [
            source,
            found.frame,
            time,
            clock,
            csv_text.as_text(name),
            round(score, 4),
            *edges,
            track_id,
        ]
