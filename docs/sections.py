"""Prints sections.md from the layer definitions: python docs/sections.py > docs/sections.md"""

from pydarknet.model.layers import SECTIONS, UNSUPPORTED, Layer, Net
from pydarknet.model.layers.activations import ACTIVATIONS

INTRODUCTION = """\
# Sections and keys

Generated from the layer definitions by `python docs/sections.py`.

- **Supported** keys mean what they do in AlexeyAB's Darknet, and have its defaults.
- **Ignored** keys change no result here. Those marked * are training features that pydarknet
  lacks, and `train` warns when one is set.
- **Refused** keys stop loading, with file and line, unless they are 0.
- Any other key gets one warning. Any other section is an error.

| Section | Supported | Ignored | Refused |
| --- | --- | --- | --- |"""


def code(names):
    return " ".join(f"`{name}`" for name in names)


def row(title, kind, common=None):
    def own(attribute):
        return sorted(set(attribute(kind)) - set(attribute(common) if common else ()))

    starred = [f"`{key}`*" for key in own(lambda k: k.untrained)]
    ignored = " ".join([code(own(lambda k: k.ignored)), *starred]).strip()
    cells = title, code(own(lambda k: k.declared())), ignored, code(own(lambda k: k.refused))
    return f"| {' | '.join(cells)} |"


print(INTRODUCTION, row("`[net]` `[network]`", Net), row("Every layer", Layer), sep="\n")
for kind in dict.fromkeys(SECTIONS.values()):
    title = code(f"[{name}]" for name in SECTIONS if SECTIONS[name] is kind)
    print(row(title if kind.native else f"{title} (pydarknet only)", kind, Layer))
for feature in dict.fromkeys(UNSUPPORTED.values()):
    title = code(f"[{name}]" for name in UNSUPPORTED if UNSUPPORTED[name] == feature)
    print(f"| {title} | | | The whole section: {feature} |")
print(f"\nActivations: {code(ACTIVATIONS)}.")
print("\nIn `[yolo]`, `iou_loss=l1` and `class_loss=0` are pydarknet's own.")
