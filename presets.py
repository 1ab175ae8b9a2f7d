"""Every setting, and its value in each model's presets. `--set name=value` changes any of them."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from autoencoders import AutoencoderConfig
from features import FeatureConfig
from scoring import ScoringConfig
from udasd import NoiseConfig, SamplerConfig, UNetConfig


@dataclass(frozen=True)
class TrainingConfig:
    """The optimisation of a network. The defaults are UD-ASD's."""

    steps: int = 0  # 0 derives the number from epochs, within step_range
    epochs: float = 100.0
    step_range: tuple[int, int] = (1, 10**9)
    batch: int = 32
    crop: int = 256  # frames per training example; an autoencoder uses its patch length
    learning_rate: float = 2e-4
    cosine: bool = True  # warm up, then decay the learning rate to zero
    weight_decay: float = 0.01
    ema: float = 0.0  # above 0, the decay of a moving average of the weights, which is saved
    hold_out: float = 0.0  # above 0, the fraction of clips that only set the threshold
    mixed: bool = True  # train in bfloat16 where the hardware supports it

    def count_steps(self, frame_count: int) -> int:
        """Return the number of steps for frame_count frames of training sound."""
        step_count = round(self.epochs * frame_count / (self.batch * self.crop))
        min_steps, max_steps = self.step_range
        return self.steps or min(max(step_count, min_steps), max_steps)


@dataclass(frozen=True)
class Settings:
    """All settings. No two groups share a name, so each is also known by its name alone."""

    model: str = "udasd"
    seed: int = 0
    channel: int = 0
    unified: bool = True  # one network for all machines, or else one for each machine type
    rescale: str = "range"  # see features.fit_normalisation
    gain_db: float = 0.0  # the largest change of level that is compensated
    lengths: tuple[float, ...] = (1.0, 2.0, 3.0, 5.0, 7.0, 10.0)  # seconds; each gets a scorer
    mixed_scoring: bool = False  # reconstruct in bfloat16; scores then depend on the hardware
    features: FeatureConfig = FeatureConfig()
    unet: UNetConfig = UNetConfig()
    noise: NoiseConfig = NoiseConfig()
    sampler: SamplerConfig = SamplerConfig()
    autoencoder: AutoencoderConfig = AutoencoderConfig()
    training: TrainingConfig = TrainingConfig()
    scoring: ScoringConfig = ScoringConfig()

    @property
    def has_large_feature_maps(self) -> bool:
        """Whether a UNet works at the spectrogram's full resolution, and so needs small batches."""
        return self.model == "udasd" and self.unet.patch == (1, 1)


# docs/papers.md gives the source of each paper value, and the reason for each fast one.
UDASD_PAPER = dict(
    seed=42,
    hop=626,
    bands=256,
    lengths=(1.0, 3.0, 10.0),
    ema=0.9999,
    epochs=300.0,
    mixed_scoring=True,
)

# Ignore what differs between recorders: DC, gain, and what codecs do above 7.2 kHz.
RECORDER_TOLERANCE = dict(low_hz=16.0, top_hz=7200.0, centred=False, gain_db=6.0)

UDASD_FAST = RECORDER_TOLERANCE | dict(
    hop=256,
    rescale="bands",
    # A small UNet that convolves along frequency, on patches of one band and two seconds
    widths=(32, 32, 32),
    blocks=0,
    heads=2,
    groups=1,
    patch=(1, 128),
    kernel=(5, 1),
    # Noise and reconstruction
    top_level=80,
    steady=0.5,
    level=10,
    ddim_steps=1,
    add_noise=False,
    # Training
    epochs=6.0,
    step_range=(300, 1000),
    batch=16,
    crop=128,
    learning_rate=3e-3,
    # Scoring
    scorer="knn",
    pooling=(
        "mean",
        "low_deficit",
        "input_high_mean",
        "input_peak",
        "modulation",
        "tone",
        "min_flux",
    ),
    components=1,
    shrinkage=0.3,
    suspects=20,
)

# A machine that is added to a run trains only its embedding, briefly and at a high rate.
NEW_EMBEDDING = dict(
    epochs=2.0, step_range=(100, 200), learning_rate=0.05, weight_decay=0.0, ema=0.0
)

AUTOENCODER_PAPER = dict(
    unified=False,
    rescale="standard",
    scorer="l2",
    hold_out=0.1,
    batch=256,
    learning_rate=1e-3,
    cosine=False,
    weight_decay=0.0,
    mixed=False,
)
AUTOENCODER_FAST = AUTOENCODER_PAPER | RECORDER_TOLERANCE
AUTOENCODER_FAST |= dict(hold_out=0.25, cosine=True, learning_rate=3e-3, step_range=(1000, 6000))
BASELINE = dict(conditioned=False, stride=1)

PRESETS: dict[str, dict[str, Mapping[str, object]]] = {
    "udasd": dict(paper=UDASD_PAPER, fast=UDASD_FAST),
    "spectrum": dict(paper=UDASD_PAPER, fast=UDASD_FAST),  # the control: no network
    "idccae": dict(
        paper=AUTOENCODER_PAPER | dict(learning_rate=1e-4),
        fast=AUTOENCODER_FAST
        | dict(filters=8, batch=64, epochs=20.0, step_range=(300, 6000), mixed=True),
    ),
    "idclstm": dict(
        paper=AUTOENCODER_PAPER | dict(stride=25),
        fast=AUTOENCODER_FAST | dict(stride=25, batch=64, step_range=(1500, 6000)),
    ),
    "ae": dict(
        paper=AUTOENCODER_PAPER | BASELINE | dict(rescale="none"),
        fast=AUTOENCODER_FAST | BASELINE | dict(epochs=30.0, step_range=(1000, 20000)),
    ),
}


def flatten_settings(settings: object) -> dict[str, Any]:
    """Return every setting by its own name, whichever group holds it."""
    values: dict[str, Any] = {}
    for name, value in vars(settings).items():
        values |= flatten_settings(value) if is_dataclass(value) else {name: value}
    return values


def replace_settings(settings: Any, changes: Mapping[str, object]) -> Any:
    """Return a copy of settings with changes applied, whichever group holds each name."""
    values = {}
    for name, value in vars(settings).items():
        if is_dataclass(value):
            values[name] = replace_settings(value, changes)
        else:
            values[name] = changes.get(name, value)
    return replace(settings, **values)


def build_settings(model: str = "udasd", preset: str = "fast", **changes: object) -> Settings:
    """Return a model's preset, with changes applied."""
    settings: Settings = replace_settings(Settings(model), {**PRESETS[model][preset], **changes})
    return settings
