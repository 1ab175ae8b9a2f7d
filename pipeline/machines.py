"""What a run knows about each machine, and which machine a recording is of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from features import SAMPLE_RATE, FeatureConfig, compute_band_centres, compute_level_db
from pipeline.errors import InputError
from pipeline.observations import Observation, find_cutoff_band
from pipeline.profiles import SpectralProfile, compute_summary_vector
from scoring import Scorer

SILENT_DB = 30  # this far below its normal level, nothing of the machine is recorded
LEVEL_STD_DB = 3  # the assumed variation of a level, when identifying machines
LEVEL_MARGIN_DB = 3  # beyond the loudest and the quietest training clip
CUTOFF_Z_SCORE = 4  # a normal state in 6% of the training clips is within this
HIGH_BAND_MARGIN_DB = 10  # above the loudest training clip
HIGH_BAND_FLOOR_DB = -20  # a spectral line below this is not loud


@dataclass
class Machine:
    """One machine's normalisation, scorers and limits."""

    network: int  # the index of its network
    slot: int  # its ID in that network
    level_db: float  # its median level
    band_offsets: Tensor  # (bands, 1), and the divisor: see features.fit_normalisation
    divisor: float
    level_range_db: tuple[float, float] = (-SILENT_DB, math.inf)  # normal, relative to level_db
    high_bands_db: Tensor = field(default_factory=lambda: torch.empty(0))  # maxima in training
    profile: SpectralProfile = SpectralProfile()
    scorers: dict[float, Scorer] = field(default_factory=dict)  # by clip length in seconds
    network_keys: list[str] = field(default_factory=list)  # segments that trained its network
    scorer_keys: list[str] = field(default_factory=list)  # segments that fitted its scorers
    verified_keys: list[str] = field(default_factory=list)  # of those, the ones added later

    def find_nearest_length(self, seconds: float) -> float:
        """Return the clip length nearest to seconds that has a scorer."""
        return min(self.scorers, key=lambda length: abs(length - seconds))

    def scorer(self, seconds: float) -> Scorer:
        """Return the scorer whose clip length is nearest to seconds."""
        return self.scorers[self.find_nearest_length(seconds)]

    def compute_frame_fraction(self, observation: Observation, config: FeatureConfig) -> float:
        """Return the fraction of its scorer's frames that dropouts and fades left observation."""
        seconds = min(self.find_nearest_length(observation.seconds), observation.window.seconds)
        expected_count = config.count_frames(round(seconds * SAMPLE_RATE))
        return min(observation.spectrogram.shape[1] / expected_count, 1.0)

    def widen_limits(self, level_db: float, high_bands_db: Tensor) -> None:
        """Make the limits include a normal clip with these measurements."""
        gain_db = level_db - self.level_db
        lowest_db = max(min(self.level_range_db[0], gain_db - LEVEL_MARGIN_DB), -SILENT_DB)
        self.level_range_db = (lowest_db, max(self.level_range_db[1], gain_db + LEVEL_MARGIN_DB))
        rows = pad_sequence([self.high_bands_db, high_bands_db], True, -math.inf)
        self.high_bands_db = rows.amax(0)

    def check_observation(self, observation: Observation, config: FeatureConfig) -> None:
        """Raise InputError if the observation cannot show this machine's condition."""
        gain_db = observation.level_db - self.level_db
        if gain_db < self.level_range_db[0]:
            if gain_db < -SILENT_DB:
                raise InputError(
                    f"silent: {-gain_db:.0f} dB below normal; the microphone or machine is off"
                )
            raise InputError(
                f"stopped: {-gain_db:.0f} dB below normal; the machine is off, or the gain is lower"
            )
        spectrum_db = observation.spectrogram.mean(1).cpu()
        normal_db = self.profile.summary_mean[: config.bands].float()
        normal_db = normal_db + self.level_db - compute_level_db(normal_db[:, None])[0]
        offset_db = spectrum_db - normal_db
        band = find_cutoff_band(offset_db) if offset_db[-1] < -10 else None  # not just louder below
        if band is not None and self.profile.compute_drop_z_score(offset_db, band) > CUTOFF_Z_SCORE:
            raise InputError(
                f"bandwidth too low: the sound ends near {compute_band_centres(config)[band]:.0f}"
                f" Hz, and the model needs {config.top_hz:.0f}; raise the source's sample rate"
                " or bit rate, or train on this source"
            )

    def compute_level_excess(self, level_db: float) -> float:
        """Return by how many dB a level is above the normal range."""
        return level_db - self.level_db - self.level_range_db[1]

    def compute_high_band_excess(self, high_bands_db: Tensor) -> Tensor:
        """Return by how many dB each high band that training also had is above its limit."""
        count = min(len(self.high_bands_db), len(high_bands_db))
        if not count:
            return torch.tensor([-math.inf])
        nearby_maxima = F.max_pool1d(self.high_bands_db[None], 3, 1, 1)[0]  # tones drift
        limits = (nearby_maxima + HIGH_BAND_MARGIN_DB).clamp(min=HIGH_BAND_FLOOR_DB)
        return high_bands_db[:count] - limits[:count]


def compute_shared_precision(machines: Mapping[str, Machine]) -> Tensor:
    """Return the inverse of all machines' pooled covariance of summary vectors."""
    counts = torch.tensor([len(machine.scorer_keys) for machine in machines.values()]).double()
    covariances = torch.stack([machine.profile.summary_covariance for machine in machines.values()])
    pooled = torch.tensordot(counts / counts.sum(), covariances, 1)
    precision: Tensor = (pooled + torch.diag(0.1 * pooled.diagonal() + 1e-3)).inverse()
    return precision


def identify_machine(
    observation: Observation,
    names: Sequence[str],
    machines: Mapping[str, Machine],
    precision: Tensor,
) -> str:
    """Return which of names is nearest in spectrum and level, by linear discriminant analysis."""
    summary = compute_summary_vector(observation.spectrogram.cpu())

    def compute_distance(name: str) -> float:
        difference = summary - machines[name].profile.summary_mean
        level_z_score = (observation.level_db - machines[name].level_db) / LEVEL_STD_DB
        return float(difference @ precision @ difference) + level_z_score**2

    return min(names, key=compute_distance)
