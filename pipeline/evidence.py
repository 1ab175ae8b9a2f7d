"""Accumulate evidence over windows. Long files and the monitor share this rule.

A window's evidence is its score's z-score among normal windows. Faint, lasting faults are found by
a CUSUM test (Page, 1954). Evidence is weighted by time, so overlapping windows do not count twice.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

from scoring import Scorer

MIN_CORRELATION_SECONDS = 10  # sound within this interval counts as one observation
CUSUM_CLIP = 2.0  # the largest z-score that counts, so that one bang is not enough
CUSUM_DRIFT = 0.5
CUSUM_LIMIT = 6.5
STRONG_Z_SCORE = 2.6  # exceeded by 0.5% of normal windows
MAX_Z_SCORE = 5.0
MIN_STRONG_SECONDS = 8
CLEAR_LIMIT = 8.0  # the log-likelihood ratio of normal to faulty that clears an alarm
WINDOW_RATE_MARGIN = 3  # see compute_window_rate


def compute_z_score(scorer: Scorer, score: float) -> float:
    """Return the standard normal value that is exceeded as often as normal clips exceed score."""
    p_value = max(scorer.compute_p_value(score), 1e-12)
    return min(-NormalDist().inv_cdf(p_value), MAX_Z_SCORE)


def compute_correlation_seconds(scorer: Scorer, window_seconds: float) -> float:
    """Return the duration of sound that is worth one independent observation."""
    autocorrelation = min(scorer.autocorrelation, 0.5)
    inflation = (1 + autocorrelation) / (1 - autocorrelation)  # of the variance of an AR(1) sum
    return max(window_seconds * inflation, MIN_CORRELATION_SECONDS)


def compute_window_rate(rate: float, window_count: float) -> float:
    """Return the false-alarm rate for each of a recording's windows, given the recording's rate.

    This is Bonferroni's correction, with a margin: such small rates lie beyond the calibration
    scores, where real sound has a heavier tail than the fitted one.
    """
    return rate / (WINDOW_RATE_MARGIN * window_count)


def update_cusum(cusum: float, z_score: float, weight: float) -> float:
    """Return the CUSUM statistic after a window that is worth weight observations."""
    clipped = min(max(z_score, -CUSUM_CLIP), CUSUM_CLIP)
    return max(cusum + weight * (clipped - CUSUM_DRIFT), 0.0)


def compute_cusum_limit(observation_count: float) -> float:
    """Return the limit for a whole recording. It grows so that false alarms do not."""
    return CUSUM_LIMIT + math.log(max(observation_count / 60, 1)) / (2 * CUSUM_DRIFT)


@dataclass(frozen=True)
class Moments:
    """Weighted sums of z-scores."""

    weight: float
    total: float
    total_of_squares: float

    def add(self, z_score: float, weight: float) -> "Moments":
        """Return the sums with one more z-score."""
        return Moments(
            self.weight + weight,
            self.total + weight * z_score,
            self.total_of_squares + weight * z_score**2,
        )

    def compute_normal_evidence(self, z_score: float) -> float:
        """Return the log-likelihood ratio of a z-score under mean 0 and under the mean of these."""
        mean = self.total / self.weight
        variance = max(self.total_of_squares / self.weight - mean**2, 1.0)
        return mean * (mean / 2 - z_score) / variance


class Alarm:
    """The state of the monitor's alarm.

    It is raised by the CUSUM, or by strong evidence for longer than one window, which a single
    bang cannot give. It clears by a second CUSUM, against the fault's own z-scores: quickly after
    a loud and steady fault, and slowly after a faint or intermittent one.
    """

    def __init__(self, window_seconds: float, correlation_seconds: float) -> None:
        self.window_seconds = window_seconds
        self.correlation_seconds = correlation_seconds
        self.is_raised = False
        self.raise_cusum = 0.0
        self.clear_cusum = 0.0
        self.strong_seconds = 0.0
        self.moments = Moments(0, 0, 0)  # of the z-scores since the alarm was raised
        self.fault_moments = self.moments  # the same, until the fault last seemed present

    def update(self, z_score: float, hop_seconds: float) -> None:
        """Take the z-score of a window that ends hop_seconds after the previous one."""
        new_seconds = min(hop_seconds, self.window_seconds)
        if self.is_raised:
            self.test_clear(z_score, new_seconds / MIN_CORRELATION_SECONDS)
            return
        weight = new_seconds / self.correlation_seconds
        self.raise_cusum = update_cusum(self.raise_cusum, z_score, weight)
        self.strong_seconds = self.strong_seconds + hop_seconds if z_score > STRONG_Z_SCORE else 0
        # One bang is in every window that ends within window_seconds after it.
        required_seconds = max(self.window_seconds + 1, MIN_STRONG_SECONDS) + hop_seconds
        if self.strong_seconds >= required_seconds - 1e-6:
            self.raise_alarm(Moments(0, 0, 0).add(z_score, 1))
        elif self.raise_cusum > CUSUM_LIMIT:
            self.raise_alarm(Moments(0, 0, 0).add(CUSUM_CLIP / 2, 1).add(z_score, 1))

    def raise_alarm(self, prior: Moments) -> None:
        """Raise the alarm, with a first estimate of the fault's z-scores."""
        self.is_raised = True
        self.clear_cusum = 0.0
        self.moments = prior
        self.fault_moments = prior

    def test_clear(self, z_score: float, weight: float) -> None:
        """Clear the alarm if recent windows are much more like normal sound than the fault."""
        evidence = self.fault_moments.compute_normal_evidence(z_score)
        self.clear_cusum = max(self.clear_cusum + weight * evidence, 0.0)
        self.moments = self.moments.add(z_score, weight)
        if self.clear_cusum == 0:
            self.fault_moments = self.moments
        elif self.clear_cusum > CLEAR_LIMIT:
            self.is_raised = False
            self.strong_seconds = 0.0
            self.raise_cusum = CUSUM_LIMIT / 2  # so that a fault that returns is found sooner
