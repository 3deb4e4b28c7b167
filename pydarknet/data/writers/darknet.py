"""The writers of Darknet's .txt labels: with a .data file, and with Ultralytics' data.yaml."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from pydarknet.data.formats.names import NAMES_FILE
from pydarknet.data.samples import Sample
from pydarknet.data.writers.writer import USUAL_SPELLINGS, Splits, TextFile, Writer, lines

UNSPLIT = ""
"""The one split of a data.yaml's set whose images are directly in `images`, as in Label Studio."""


class DataFileWriter(Writer):
    """Writes a .data file with its lists, and a folder of images and labels for each split."""

    def image_folder(self, split: str) -> Path:
        return Path(split)

    def label_files(self, split: str, sample: Sample) -> Iterator[TextFile]:
        yield sample.path.with_suffix(".txt"), _label_lines(sample)

    def set_files(self, splits: Splits) -> Iterator[TextFile]:
        for split, samples in splits.items():
            yield Path(f"{split}.txt"), lines(f"./{x.path.as_posix()}" for x in samples)
            yield Path(split, NAMES_FILE), lines(self.names)  # labelImg looks beside the labels.
        yield Path("obj.names"), lines(self.names)
        # C Darknet does not make its backup folder, and fails at its first checkpoint.
        yield Path("backup/.keep"), []
        settings = [
            f"classes = {len(self.names)}",
            *(f"{split} = ./{split}.txt" for split in splits),
            "names = ./obj.names",
            "backup = backup",
        ]
        yield Path("obj.data"), lines(settings)


class DataYamlWriter(Writer):
    """Writes a data.yaml, with parallel folders of `images` and `labels`."""

    def image_folder(self, split: str) -> Path:
        return Path("images", USUAL_SPELLINGS.get(split, split))

    def label_files(self, split: str, sample: Sample) -> Iterator[TextFile]:
        yield self._label_folder(split) / f"{sample.path.stem}.txt", _label_lines(sample)

    def set_files(self, splits: Splits) -> Iterator[TextFile]:
        entries: dict[str, object] = {}
        for split in splits:
            key = "train" if split == UNSPLIT else USUAL_SPELLINGS.get(split, split)
            entries[key] = self.image_folder(split).as_posix()
            yield self._label_folder(split) / NAMES_FILE, lines(self.names)  # For labelImg.
        yield Path(NAMES_FILE), lines(self.names)  # For Label Studio.
        entries["names"] = dict(enumerate(self.names))
        yield Path("data.yaml"), [yaml.safe_dump(entries, allow_unicode=True, sort_keys=False)]

    def _label_folder(self, split: str) -> Path:
        return Path("labels", USUAL_SPELLINGS.get(split, split))


def _label_lines(sample: Sample) -> Iterator[str]:
    rows = sample.labels.tolist()
    return lines(f"{int(number)} {x:.6f} {y:.6f} {w:.6f} {h:.6f}" for number, x, y, w, h in rows)
