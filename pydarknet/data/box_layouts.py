"""Detecting annotations whose boxes use the wrong units or the wrong coordinate convention."""

import itertools
from collections.abc import Sequence

import numpy as np

from pydarknet.data.samples import Findings, Sample, all_labels
from pydarknet.ops.boxes import to_corners

_SLACK = 0.05
"""How far a box may overflow its image, as a fraction of the side. Boxes often do a little."""
_SUSPICIOUS_SHARE = 0.1
_SAMPLES_AT_ONCE = 1000
_LEAST_FOR_CORNERS = 2
_LEAST_FOR_SHIFTS = 10
"""Overflowing boxes needed before a mix-up of centre and top left corner is suspected.

A few boxes could fit that reading by accident, though hardly the reading as two corners.
"""


def check_units(samples: Sequence[Sample], findings: Findings) -> None:
    """Report a problem if boxes that should be in pixels are all fractions of their image."""
    corners = to_corners(_boxes(samples))
    are_fractions = (corners < 2).all() and (abs(corners - corners.round()) > 1e-6).any()
    if are_fractions:
        first = next(sample for sample in samples if len(sample.labels))
        findings.problems.append(
            f"{first.annotations[0]}: the boxes are all under 2 pixels, so they look like "
            "fractions of their images. This format needs pixels: multiply them by the width and "
            "height."
        )


def check_layout(samples: Sequence[Sample], starts_at_corner: bool, findings: Findings) -> None:
    """Report boxes that overflow their images, as a problem if another convention fits them all.

    The labels are in fractions. `starts_at_corner` says whether the format's first two numbers are
    the top left corner, as in COCO, or the centre, as in Darknet.
    """
    batches = itertools.batched(samples, _SAMPLES_AT_ONCE)
    fits = [_fits(to_corners(_boxes(batch))) for batch in batches]
    is_outside = ~np.concatenate([np.zeros(0, bool), *fits])
    count = is_outside.sum()
    if count < max(_SUSPICIOUS_SHARE * len(is_outside), _LEAST_FOR_CORNERS):
        return
    boxes = _boxes(samples)
    owners = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    outside = [samples[number] for number in owners[is_outside]]
    sides = boxes[:, 2:]
    points = boxes[:, :2] - sides / 2 if starts_at_corner else boxes[:, :2]
    layouts = {"left, top, right and bottom": np.hstack([points, sides])}
    if count >= _LEAST_FOR_SHIFTS:
        layouts["left, top, width and height"] = np.hstack([points, points + sides])
        layouts["centre, width and height"] = to_corners(np.hstack([points, sides]))
    for layout, corners in layouts.items():
        if _fits(corners).all():
            wanted = "left, top" if starts_at_corner else "centre"
            findings.problems.append(
                f"{outside[0].annotations[0]}: {count:,} of {len(boxes):,} boxes reach past their "
                f"images, and all would fit as {layout}. This format needs {wanted}, width and "
                "height."
            )
            return
    findings.notes["Boxes that reach well past their images"] += [str(x.path) for x in outside]


def _boxes(samples: Sequence[Sample]) -> np.ndarray:
    return all_labels(samples)[:, 1:].astype(float)


def _fits(corners: np.ndarray) -> np.ndarray:
    is_ordered = (corners[:, :2] <= corners[:, 2:] + 1e-6).all(1)
    return is_ordered & (abs(corners - 0.5) <= 0.5 + _SLACK).all(1)
