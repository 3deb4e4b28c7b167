"""The `[net]` section: the input's shape and the training recipe."""

import math

from pydarknet.model import keys
from pydarknet.model.cfg import Section
from pydarknet.model.levels import Levels, parse_levels

POLICIES = ("constant", "steps", "step", "exp", "poly", "random", "sigmoid", "sgdr")


class Net(keys.Settings):
    """The keys of `[net]`."""

    for_detection = keys.names("width height channels letter_box levels")
    ignored = keys.names(
        "seen max_epochs inputs loss_scale "
        "use_cuda_graph optimized_memory workspace_size_limit_MB max_chart_loss "
        "show_receptive_field time_steps sequential_subdivisions seq_scales augment_speed "
        "try_fix_nan num_sigmas_reject_badlabels contrastive_jit_flip contrastive_color"
    )
    untrained = keys.names(
        "adversarial_lr attention dynamic_minibatch track weights_reject_freq equidistant_point "
        "badlabels_rejection_percentage contrastive unsupervised"
    )

    width = keys.integer(0, least=1)
    height = keys.integer(0, least=1)
    channels = keys.integer(0, least=1)
    letter_box = keys.flag()
    levels = keys.Key[Levels | None](None, lambda entry: parse_levels(entry.value))

    batch = keys.integer(1, least=1)
    subdivisions = keys.integer(1, least=1)
    max_batches = keys.integer(0)
    momentum = keys.number(0.9, most=1)
    decay = keys.number(0.0001)
    adam = keys.flag()
    B1 = keys.number(0.9, most=0.999999)
    B2 = keys.number(0.999, most=0.999999)
    eps = keys.number(1e-6)
    ema_alpha = keys.number(0.0, most=1)

    learning_rate = keys.number(0.001)
    burn_in = keys.integer(0)
    power = keys.number(4.0)
    policy = keys.word("constant", POLICIES)
    steps = keys.numbers(least=-math.inf)
    scales = keys.numbers()
    step = keys.integer(1, least=1)
    scale = keys.number(1.0)
    gamma = keys.number(1.0, least=-math.inf)
    learning_rate_min = keys.number(1e-5)
    sgdr_cycle = keys.integer(0)
    sgdr_mult = keys.integer(2, least=1)

    flip = keys.flag(True)
    saturation = keys.number(1.0)
    exposure = keys.number(1.0)
    hue = keys.number(0.0)
    blur = keys.integer(0)
    gaussian_noise = keys.integer(0)
    mosaic = keys.flag()
    mosaic_bound = keys.flag()
    mixup = keys.integer(0)
    cutmix = keys.flag()
    resize_step = keys.integer(32, least=1)

    # Only classifiers read these.
    angle = keys.number(0.0, least=-math.inf)
    aspect = keys.number(1.0)
    min_crop = keys.number(0.0)
    max_crop = keys.number(0.0)
    label_smooth_eps = keys.number(0.0, most=1)

    def __init__(self, section: Section) -> None:
        super().__init__(section)
        if section.name not in ("net", "network"):
            raise self.error(f"a cfg starts with [net], not [{section.name}].")
