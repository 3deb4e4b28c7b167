"""`map --mistakes`: an HTML page of the images with most errors, labels beside detections."""

import html
import logging
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from pydarknet.evaluation.mean_average_precision import Verdict
from pydarknet.evaluation.report import BACKGROUND, ImageCounts, Report
from pydarknet.inference.detections import Detection
from pydarknet.media import drawing, saving
from pydarknet.media.images import size_of
from pydarknet.ops.boxes import scale_of, to_corners
from pydarknet.util import fonts, replacing, writing

log = logging.getLogger(__name__)
_MOST_IMAGES = 50
_MOST_SUSPECTS = 100
_CONFIDENT = 0.5
_PANEL_SIDE = 800
_COLOURS = {
    "right": (255, 255, 255),
    "missed": (40, 220, 255),
    "false": (230, 110, 255),
    "confused": (255, 210, 60),
}
_GENERATOR = '<meta name="generator" content="pydarknet">'
_PAGE = replacing.signed(_GENERATOR, "our page of mistakes")
_FACTS = replacing.starting_like(rb'{\s*"images": \[\s*{\s*"file":', "our list of mistakes")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 90em; padding: 0 1em }
img { max-width: 100% }
h3 { margin: 2em 0 0.3em; overflow-wrap: anywhere }
td, th { padding: 0.1em 1.2em 0.1em 0; text-align: left }
.kind { border: 1px solid; color: black; padding: 0 0.4em }
"""


class Suspect(NamedTuple):
    """A detection that casts doubt on the labels: one may be missing, or of the wrong class."""

    file: str
    detection: Detection
    label: str | None = None
    """The class that the object is labelled as, if it has a label."""

    def as_json(self) -> dict[str, object]:
        """The entry for mistakes.json."""
        label = {} if self.label is None else {"label": self.label}
        return {"file": self.file, **self.detection._asdict(), **label}


class Mistakes:
    """Collects the images with the most detection errors, and writes them as an HTML gallery."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._page = folder / "index.html"
        self._worst: list[Verdict] = []
        self._unlabelled: list[Suspect] = []
        self._confused: list[Suspect] = []
        replacing.check(self._page, _PAGE)
        replacing.check(folder / "mistakes.json", _FACTS)
        for path in self._earlier_pictures():
            replacing.check(path, saving.DRAWING)

    def add(self, verdict: Verdict) -> None:
        """Record one image's errors, and the detections that cast doubt on its labels."""
        if _badness(verdict)[0]:
            self._worst.append(verdict)
            if len(self._worst) > 2 * _MOST_IMAGES:
                self._keep_worst()
        found = verdict.found
        for detection in found[verdict.is_unlabelled & (found.scores > _CONFIDENT)]:
            self._unlabelled.append(Suspect(str(found.source), detection))
        disputed = verdict.disputed
        is_confused = disputed != BACKGROUND
        for detection, class_id in zip(found[is_confused], disputed[is_confused], strict=True):
            label = found.class_names[class_id]
            self._confused.append(Suspect(str(found.source), detection, label))

    def write(self, report: Report) -> None:
        """Write the pictures, the page, and the same facts as JSON."""
        self._keep_worst()
        for suspects in (self._unlabelled, self._confused):
            suspects.sort(key=lambda suspect: -suspect.detection.score)
        names = [f"mistake_{rank:02}.jpg" for rank in range(1, len(self._worst) + 1)]
        for name, verdict in zip(names, self._worst, strict=True):
            saving.save(self._folder / name, _picture(verdict))
        for path in self._earlier_pictures():
            if path.name not in names:
                path.unlink()
        worst = [verdict.counts for verdict in self._worst]
        page = _page(report, worst, names, self._unlabelled, self._confused)
        writing.write_bytes(self._page, page.encode("utf-8", "replace"), _PAGE)
        facts = {
            "images": [counts._asdict() for counts in report.per_image],
            "confident_false": [suspect.as_json() for suspect in self._unlabelled],
            "confused": [suspect.as_json() for suspect in self._confused],
        }
        writing.write_json(self._folder / "mistakes.json", facts)
        log.info(f"The mistakes are in {self._page}")

    def _earlier_pictures(self) -> list[Path]:
        return list(self._folder.glob("mistake_[0-9][0-9].jpg"))

    def _keep_worst(self) -> None:
        self._worst = sorted(self._worst, key=_badness, reverse=True)[:_MOST_IMAGES]


def _badness(verdict: Verdict) -> tuple[int, float]:
    """The key that ranks images: the number of errors, then the wrong detections' summed scores."""
    counts = verdict.counts
    is_wrong = verdict.actual != verdict.found.class_ids
    return counts.missed + counts.false + counts.confused, verdict.found.scores[is_wrong].sum()


def _kind(own: int, other: int, if_alone: str) -> str:
    if other == BACKGROUND:
        return if_alone
    return "right" if other == own else "confused"


def _picture(verdict: Verdict) -> np.ndarray:
    found = verdict.found
    names = found.class_names
    width, height = found.size
    zoom = _PANEL_SIDE / max(width, height)
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    smoothing = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
    image = cv2.resize(found.pixels(), size, interpolation=smoothing)

    def label(prefix: str, class_id: int, suffix: str = "") -> fonts.Lettering:
        stand_in = f"{prefix} class {class_id}{suffix}"
        return fonts.lettering(f"{prefix} {names[class_id]}{suffix}", stand_in)

    class_ids = verdict.labels[:, 0].astype(int).tolist()
    kinds = list(map(_kind, class_ids, verdict.predicted, ["missed"] * len(class_ids)))
    boxes = to_corners(verdict.labels[:, 1:]) * scale_of(size)
    truth = _panel(image, boxes, kinds, list(map(label, kinds, class_ids)))

    class_ids = found.class_ids.tolist()
    kinds = list(map(_kind, class_ids, verdict.actual, ["false"] * len(class_ids)))
    scores = [f" {score:.0%}" for score in found.scores]
    prediction = _panel(
        image, found.boxes * zoom, kinds, list(map(label, kinds, class_ids, scores))
    )

    gap = np.full((size_of(image)[1], 8, 3), 255, np.uint8)
    return np.hstack([truth, gap, prediction])


def _panel(
    image: np.ndarray, boxes: np.ndarray, kinds: list[str], labels: list[fonts.Lettering]
) -> np.ndarray:
    """Draw boxes on a copy of an image: errors in colour with labels, the rest as thin lines."""
    canvas = image.copy()
    is_right = np.array([kind == "right" for kind in kinds], bool)
    drawing.draw(canvas, boxes[is_right], [], [_COLOURS["right"]] * is_right.sum(), thickness=1)
    wrong = np.flatnonzero(~is_right)
    colours = [_COLOURS[kinds[number]] for number in wrong]
    return drawing.draw(canvas, boxes[wrong], [labels[number] for number in wrong], colours)


def _page(
    report: Report,
    worst: list[ImageCounts],
    pictures: list[str],
    unlabelled: list[Suspect],
    confused: list[Suspect],
) -> str:
    def chip(kind: str, count: int) -> str:
        blue, green, red = _COLOURS[kind]
        style = f"background: rgb({red}, {green}, {blue})"
        return f'<span class="kind" style="{style}">{count:,} {kind}</span>'

    def chips(images: list[ImageCounts]) -> str:
        kinds = ("missed", "false", "confused")
        wrong = [chip(kind, sum(getattr(each, kind) for each in images)) for kind in kinds]
        return " ".join([*wrong, chip("right", sum(each.found for each in images))])

    lines = [
        f'<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n{_GENERATOR}',
        f"<title>Mistakes</title>\n<style>{_STYLE}</style>\n<h1>Mistakes</h1>",
        f"<p>In {report.images:,} images, at a score of {html.escape(report.thresholds)} "
        f"and an IoU of {report.iou:g}: {chips(report.per_image)}</p>",
        "<p>A missed object has no detection. A false detection has no label of its own. "
        "A confused object was found as another class. Matches go by score, so these counts can "
        "differ a little from Darknet's TP and FP. "
        'See also the <a href="#suspects">likely missing labels</a>, and the '
        '<a href="#confused">confused classes</a>.</p>',
        f"<h2>The {len(worst)} worst images</h2>",
        "<p>The labels are on the left, and the detections on the right.</p>",
    ]
    for rank, (counts, picture) in enumerate(zip(worst, pictures, strict=True), 1):
        lines.append(f'<h3 id="image-{rank}">{rank}. {html.escape(counts.file)}</h3>')
        lines.append(f'<p>{chips([counts])}</p>\n<img src="{picture}" alt="" loading="lazy">')

    ranks = {counts.file: rank for rank, counts in enumerate(worst, 1)}
    lines += [
        '<h2 id="suspects">Confident false boxes</h2>',
        f"<p>{len(unlabelled):,} score above {_CONFIDENT:.0%} where nothing is labelled. Such "
        "boxes are often labels that are missing. mistakes.json has them all.</p>",
        *_table("<th>Class", unlabelled, ranks),
        '<h2 id="confused">Confused classes</h2>',
        f"<p>{len(confused):,} labelled objects score highest as another class. The most confident "
        "are often labels of the wrong class. mistakes.json has them all.</p>",
        *_table("<th>Found as<th>Labelled as", confused, ranks),
    ]
    return "\n".join([*lines, "</html>\n"])


def _table(class_headings: str, suspects: list[Suspect], ranks: dict[str, int]) -> list[str]:
    """The lines of an HTML table of the first suspects, which links to the pictures of `ranks`."""
    lines = [f"<table>\n<tr><th>Score{class_headings}<th>Image<th>Left, top, right, bottom"]
    for file, (name, score, box, _), label in suspects[:_MOST_SUSPECTS]:
        classes = "".join(f"<td>{html.escape(each)}" for each in (name, label) if each is not None)
        image = html.escape(file)
        if file in ranks:
            image = f'<a href="#image-{ranks[file]}">{image}</a>'
        corners = ", ".join(f"{edge:.0f}" for edge in box)
        lines.append(f"<tr><td>{score:.0%}{classes}<td>{image}<td>{corners}")
    return [*lines, "</table>"]
