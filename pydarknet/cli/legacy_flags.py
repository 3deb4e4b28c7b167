"""Darknet's single-dash flags, which may stand anywhere and which every command accepts."""

import re
from collections.abc import Sequence

import click

from pydarknet.errors import DarknetError

_SPELLINGS = {"-dontshow": "-dont_show", "-noshow": "-dont_show"}
_SWITCHES = frozenset(
    "-dont_show -ext_output -letter_box -map -clear -save_labels -overwrite -verbose -trace "
    "-show -nogpu -topk -dontuse_opencv".split()
)
_WITH_VALUES = frozenset(
    "-thresh -iou_thresh -hier -points -i -gpus -c -out -out_filename -json_file_output "
    "-num_of_clusters -width -height -avgframes -t".split()
)
_COMMANDS = ("detector", "classifier", "detect", "partial")
_OWN_NAMES = {"-thresh": "--thresh", "-letter_box": "--letterbox", "-out": "--json"}
DARKNET_DETECT = "darknet-detect"


class Command(click.Command):
    """A Darknet-style command. It skips other commands' flags, and refuses unsupported ones."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        words, flags = _separate(args)
        # click would take `-json_port` for `-j`, `-s` and so on.
        unknown = [word for word in words if re.match("-+[a-zA-Z]", word) and word not in own]
        if unknown:
            raise DarknetError(
                f"`{self.name}` has no equivalent of {', '.join(unknown)}. Remove it, and any "
                "value after it."
            )
        kept = [word for flag in flags if flag[0] in own for word in flag]
        return super().parse_args(ctx, words + kept)


def rearranged(arguments: Sequence[str]) -> list[str]:
    """Move each `--import FILE` before the command's name, and Darknet's flags after it."""
    imported, others = split_imports(arguments)
    return [f"--import={path}" for path in imported] + _with_flags_last(others)


def split_imports(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split arguments into the files that `--import` names, wherever it stands, and the rest."""
    imported = []
    others = []
    remaining = iter(arguments)
    for word in remaining:
        if word == "--":
            others += [word, *remaining]
        elif word.startswith("--import="):
            imported.append(word.removeprefix("--import="))
        elif word == "--import" and (path := next(remaining, None)) is not None:
            imported.append(path)
        else:
            others.append(word)
    return imported, others


def _with_flags_last(arguments: Sequence[str]) -> list[str]:
    """Move Darknet's flags after the command's name. Other command lines stay as they are."""
    words, flags = _separate(arguments)
    if not (flags and words and words[0] in _COMMANDS):
        return list(arguments)
    if words[0] != "detect":
        return words + [word for flag in flags for word in flag]
    is_darknets = len(words) in (3, 4) and words[1].lower().endswith(".cfg")
    if is_darknets and not any(word.startswith("-") for word in words):
        return [DARKNET_DETECT, *words[1:], *(word for flag in flags for word in flag)]
    for name, *value in flags:  # Among our own options, they act as those do.
        if name not in ("-dont_show", "-ext_output", "-verbose"):
            words += [_OWN_NAMES.get(name, f"-{name}"), *value]
    return words


def _separate(arguments: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Split arguments into ordinary words and Darknet's flags, each flag with its value."""
    words = []
    flags = []
    remaining = iter(arguments)
    for word in remaining:
        name = _SPELLINGS.get(word, word)
        if name == "-nogpu":
            flags.append(["-i", "-1"])
        elif name in _SWITCHES:
            flags.append([name])
        elif name in _WITH_VALUES:
            value = next(remaining, None)
            flags.append([name] if value is None else [name, value])
        else:
            words.append(word)
    return words, flags
