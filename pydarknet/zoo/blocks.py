"""Optional blocks. Each keeps its input's shape, so it can go anywhere."""

from collections.abc import Callable

from pydarknet.zoo.writer import Map, Writer

REDUCTION = 16


def squeeze_excitation(cfg: Writer, x: Map) -> Map:
    hidden = cfg.bare_conv(cfg.add("avgpool", x), max(x.channels // REDUCTION, 1), "relu")
    return cfg.gate("scale_channels", cfg.bare_conv(hidden, x.channels, "logistic"), x)


def _channel_attention(cfg: Writer, x: Map) -> Map:
    """The global mean and maximum, through one shared MLP."""
    width = max(x.channels // REDUCTION, 1)
    hidden = cfg.bare_conv(cfg.add("avgpool", x), width, "relu")
    mean = cfg.bare_conv(hidden, x.channels, "linear")
    peak = cfg.bare_conv(cfg.add("global_maxpool", x), width, "relu", share_index=hidden.layer)
    peak = cfg.bare_conv(peak, x.channels, "linear", share_index=mean.layer)
    return cfg.gate("scale_channels", cfg.shortcut(peak, mean, activation="logistic"), x)


def cbam(cfg: Writer, x: Map) -> Map:
    x = _channel_attention(cfg, x)
    gate = cfg.bare_conv(cfg.add("channel_pool", x, 2), 1, "logistic", size=7)
    return cfg.gate("scale_channels", gate, x, scale_wh=1)


def dilated_attention(cfg: Writer, x: Map) -> Map:
    """CBAM whose spatial gate sums three dilated 3x3 convolutions."""
    x = _channel_attention(cfg, x)
    pooled = cfg.add("channel_pool", x, 2)
    *others, last = [cfg.bare_conv(pooled, 1, "linear", 3, dilation=rate) for rate in (1, 2, 4)]
    gate = cfg.shortcut(last, *others, activation="logistic")
    return cfg.gate("scale_channels", gate, x, scale_wh=1)


def pointwise_attention(cfg: Writer, x: Map) -> Map:
    return cfg.gate("sam", cfg.bare_conv(x, x.channels, "logistic"), x)


ATTENTION: dict[str, Callable[[Writer, Map], Map]] = {
    "se": squeeze_excitation,
    "cbam": cbam,
    "dam": dilated_attention,
    "sam": pointwise_attention,
}


def spp(cfg: Writer, x: Map) -> Map:
    pools = [cfg.maxpool(x, size, stride=1) for size in (5, 9, 13)]
    return cfg.conv(cfg.route(*reversed(pools), x), x.channels, 1)


# The next two are added to their input, so that they can start as the identity.


def dense(cfg: Writer, x: Map) -> Map:
    growth, features = x.channels // 16, x
    for _ in range(4):
        features = cfg.route(cfg.conv(cfg.conv(features, 4 * growth, 1), growth, 3), features)
    return cfg.shortcut(cfg.conv(features, x.channels, 1), x)


def dilated(cfg: Writer, x: Map) -> Map:
    narrow = cfg.conv(x, x.channels // 4, 1)
    branches = [cfg.conv(narrow, narrow.channels, 3, dilation=rate) for rate in (1, 2, 4)]
    return cfg.shortcut(cfg.conv(cfg.route(*branches), x.channels, 1), x)
