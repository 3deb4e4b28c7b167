"""Finding out how the run that trained a model held out its validation images."""

import os
from contextlib import suppress
from pathlib import Path

from pydarknet.errors import DarknetError
from pydarknet.model.formats.pt import read_pt
from pydarknet.zoo.runs import runs_in


def kept_groups(model: object, weights: object) -> bool:
    """Whether a model's run held out near copies together, as new runs do.

    Only the run's `_last.pt` can say that it did not. It is looked for beside the weights.
    """
    source = weights or model
    if not isinstance(source, str | os.PathLike):
        return True
    runs = runs_in(source)
    path = runs[0][1] if runs else Path(source)
    last = path.parent / f"{path.stem.rpartition('_')[0]}_last.pt"
    with suppress(DarknetError):  # It may be absent, damaged or another program's.
        if training := read_pt(last).training:
            return bool(training["overrides"].get("keeps_groups"))
    return True
