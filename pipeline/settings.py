"""Parse `--set name=value`, and refuse settings that cannot work before any time is spent."""

import math
from collections.abc import Mapping
from typing import Any

from features import RESCALE_RULES, SAMPLE_RATE
from pipeline.errors import InputError
from presets import PRESETS, Settings, build_settings, flatten_settings, replace_settings
from scoring import GROUP_COUNT, PEAK_FRAMES, POOLINGS
from udasd import NUM_TIMESTEPS

MAY_BE_ZERO = {
    *("seed", "channel", "gain_db", "low_hz", "blocks", "attention_from", "steady", "suspects"),
    *("alpha", "constant", "steps", "weight_decay", "ema", "hold_out", "shrinkage"),
}
UPPER_LIMITS = {
    "fft": 16_384,
    "bands": 1024,
    "top_hz": SAMPLE_RATE // 2,
    "lengths": 120,
    "widths": 1024,
    "blocks": 8,
    "patch": 1024,
    "kernel": 15,
    "top_level": NUM_TIMESTEPS,
    "filters": 128,
    "steps": 10**7,
    "epochs": 10**5,
    "batch": 4096,
    "crop": 4096,
    "components": 64,
    "alpha": 1,
    "shrinkage": 1,
    "hold_out": 0.5,
}
MAX_LIST_LENGTH = 12
MAX_FEATURE_MAP_SIZE = 2**28  # values in a batch's largest feature map; twice the paper's


def convert_value(text: str, default: Any) -> object:
    """Convert text to the type of default. Commas separate a tuple's items."""
    if isinstance(default, tuple):
        return tuple(convert_value(item, default[0]) for item in text.split(","))
    if isinstance(default, bool):
        return bool(["false", "true"].index(text.lower()))
    return type(default)(text.strip())


def parse_setting(assignment: str) -> tuple[str, object]:
    """Return the name and the typed value of `name=value`."""
    name, _, text = assignment.partition("=")
    defaults = flatten_settings(Settings())
    del defaults["model"]
    if name not in defaults:
        raise InputError(f"--set {assignment}: the settings are {', '.join(defaults)}")
    try:
        return name, convert_value(text, defaults[name])
    except ValueError:
        raise InputError(f"--set {assignment}: expected a value like {defaults[name]}") from None


def validate_ranges(settings: Settings) -> None:
    """Raise InputError if any single value is out of range."""
    for name, value in flatten_settings(settings).items():
        items = value if isinstance(value, tuple) else (value,)
        if len(items) > MAX_LIST_LENGTH:
            raise InputError(f"{name} has {len(items)} values: the limit is {MAX_LIST_LENGTH}")
        minimum = 0 if name in MAY_BE_ZERO else 1e-12
        maximum = UPPER_LIMITS.get(name, 2**32 - 1)
        for item in items:
            if type(item) in (int, float) and not minimum <= item <= maximum:
                lower = "from 0" if name in MAY_BE_ZERO else "above 0"
                raise InputError(f"{name}={item} is out of range: {lower}, to a limit of {maximum}")


def validate_settings(settings: Settings) -> Settings:
    """Return settings, or raise InputError with the first rule that they break."""
    validate_ranges(settings)
    features = settings.features
    unet = settings.unet
    training = settings.training
    scoring = settings.scoring
    if not len(unet.patch) == len(unet.kernel) == len(training.step_range) == 2:
        raise InputError("patch, kernel and step_range take two values")

    band_multiple = GROUP_COUNT
    map_size = training.batch * features.bands * 32 * settings.autoencoder.filters
    if settings.model == "udasd":
        row_multiple = unet.patch[0] * unet.resample_factor[0] ** (len(unet.widths) - 1)
        band_multiple = math.lcm(GROUP_COUNT, row_multiple)
        channels_per_value = max(unet.widths[0] // math.prod(unet.patch), 2)
        map_size = training.batch * features.bands * training.crop * channels_per_value
    width_multiple = math.lcm(2, unet.groups, unet.heads)
    shortest = min(settings.lengths)
    shortest_frames = features.count_frames(int(0.9 * shortest * SAMPLE_RATE))

    rules = {
        "false_alarm_rate must be below 1": scoring.false_alarm_rate < 1,
        "ema must be below 1": training.ema < 1,
        "scorer must be knn, gmm, l1 or l2": scoring.scorer in ("knn", "gmm", "l1", "l2"),
        f"pooling must be among {', '.join(POOLINGS)}": set(scoring.pooling) <= set(POOLINGS),
        f"rescale must be among {', '.join(RESCALE_RULES)}": settings.rescale in RESCALE_RULES,
        "low_hz must be below top_hz": features.low_hz < features.top_hz,
        "hop must be at least fft / 64, and 16": features.hop >= max(features.fft / 64, 16),
        f"bands must be a multiple of {band_multiple}": features.bands % band_multiple == 0,
        "lengths must be 1 s or more": shortest >= 1,
        f"lengths must hold over {PEAK_FRAMES} frames": shortest_frames > PEAK_FRAMES,
        "level must be at most top_level": settings.sampler.level <= settings.noise.top_level,
        "kernel must be odd": math.prod(unet.kernel) % 2 == 1,
        f"widths must be multiples of {width_multiple}": (
            math.gcd(*unet.widths) % width_multiple == 0
        ),
        "an autoencoder needs batch=2 or more": settings.model == "udasd" or training.batch > 1,
        f"batch, crop, bands and widths give feature maps of {map_size:,} values:"
        f" the limit is {MAX_FEATURE_MAP_SIZE:,}": map_size <= MAX_FEATURE_MAP_SIZE,
    }
    for rule, is_satisfied in rules.items():
        if not is_satisfied:
            raise InputError(rule)
    return settings


def apply_changes(settings: Settings, changes: Mapping[str, object]) -> Settings:
    """Return settings with a user's changes applied and validated."""
    if unknown_names := changes.keys() - flatten_settings(settings).keys():
        raise InputError(f"unknown setting: {', '.join(sorted(unknown_names))}")
    if "components" in changes and settings.scoring.scorer == "knn":  # only a GMM has components
        changes = {"scorer": "gmm", **changes}
    return validate_settings(replace_settings(settings, changes))


def get_preset(model: str, preset: str) -> Settings:
    """Return the settings of a model's preset, given their names by a user."""
    if preset not in PRESETS.get(model, {}):
        raise InputError(f"model {model} has no preset {preset}: models are {', '.join(PRESETS)}")
    return build_settings(model, preset)


def apply_refit_changes(
    settings: Settings, changes: Mapping[str, object]
) -> tuple[Settings, set[str]]:
    """Apply changes to a trained run. Also return the changed names that outdate its scorers."""
    new_settings = apply_changes(settings, {"steps": 0, **changes})
    old_values = flatten_settings(settings)
    new_values = flatten_settings(new_settings)
    changed = {name for name in new_values if new_values[name] != old_values[name]}
    changed -= {"steps", "false_alarm_rate", "suspects"}
    samples_noise = settings.sampler.add_noise or settings.sampler.ancestral
    if settings.model != "udasd" or not samples_noise:
        changed.discard("seed")
    refittable = {"lengths", "mixed_scoring", "seed", "channel"}
    refittable |= {*vars(settings.sampler), *vars(settings.scoring)}
    if fixed := changed - refittable:
        raise InputError(f"--from: changing {', '.join(sorted(fixed))} needs a new training")
    return new_settings, changed
