"""`new`: a cfg from a base, a user's options and, if given, their data."""

from collections.abc import Sequence

from pydarknet.errors import DarknetError
from pydarknet.model import editing
from pydarknet.model.editing import Anchors
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.util import files
from pydarknet.zoo import custom
from pydarknet.zoo.loading import is_stock_name, load_graph


def new_cfg(
    base: files.PathLike,
    architecture: custom.Architecture | None = None,
    *,
    classes: int | None = None,
    size: SizeLike | None = None,
    channels: int | None = None,
    anchors: int | Anchors | None = None,
    masks: Sequence[int] | None = None,
    data: files.PathLike | None = None,
    box_loss: str | None = None,
    class_loss: bool = True,
) -> str:
    """The text of the cfg. `anchors` is their sizes, or how many to fit or interpolate."""
    graph = load_graph(base)
    if architecture and architecture.changes():
        graph = Graph(architecture.build(str(base) if is_stock_name(base) else f"the file {base}"))
    graph = graph.resized(size)
    if channels:
        graph = Graph(graph.cfg.edited({-1: {"channels": channels}}))
    if data is not None:
        classes = _classes_of(data, classes)
    if classes:
        graph = Graph(editing.with_advised_length(Graph(editing.with_classes(graph, classes))))
    if anchors or masks or data:
        graph = Graph(editing.with_anchors(graph, _anchors(graph, anchors, masks, data), masks))
    if box_loss:
        graph = Graph(custom.with_box_loss(graph, box_loss))
    if not class_loss:
        graph = Graph(custom.without_class_loss(graph))
    return custom.with_header(graph, str(base))


def _classes_of(data: files.PathLike, asked: int | None) -> int:
    from pydarknet.data.datafile import DataFile

    classes = DataFile(data).classes() or asked
    if classes is None:
        raise DarknetError(f"{data} has no `classes` or `names` line.")
    if asked not in (None, classes):
        raise DarknetError(f"{data} has {classes} classes, not the {asked} of --classes.")
    return classes


def _anchors(
    graph: Graph,
    given: int | Anchors | None,
    masks: Sequence[int] | None,
    data: files.PathLike | None,
) -> Anchors:
    if isinstance(given, Sequence):
        return given
    count = given or sum(masks or graph.anchors_per_head)
    editing.deal_anchors(count, len(graph.heads), masks)
    if data is None:
        return custom.interpolate(graph.anchors, count)
    from pydarknet.data.anchors import cluster, training_extents
    from pydarknet.data.datafile import DataFile

    return cluster(training_extents(DataFile(data), graph.size, graph.net.letter_box), count)
