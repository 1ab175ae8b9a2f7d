"""The detector: the stages that every model shares, in order.

recording -> windows -> log-Mel -> reconstruct as this machine, normal -> residual
          -> pool over time -> window score -> evidence over windows -> decision
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoencoders import AUTOENCODERS, Autoencoder
from features import compensate_gain
from pipeline import model_file, probes
from pipeline.convolutions import move_network
from pipeline.decoding import ArraySource, Source, open_source
from pipeline.devices import disable_tf32, select_device, use_precision
from pipeline.errors import InputError
from pipeline.files import write_atomically
from pipeline.layouts import find_candidates
from pipeline.machines import Machine, compute_shared_precision, identify_machine
from pipeline.observations import Observation, observe_window
from pipeline.settings import apply_changes
from pipeline.verdicts import Recording, Verdict, apply_limits, finalise_verdict
from pipeline.windows import Window, split_windows
from presets import Settings
from scoring import Pooled, pool
from udasd import Diffusion

type Network = Diffusion | Autoencoder


class Detector:
    """Load one with `Detector.load(run)`, and call `judge` on a file or an array."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.networks: list[Network] = []
        self.machines: dict[str, Machine] = {}
        self.record: dict[str, Any] = {}  # versions, clip counts and losses
        self.batch_size = 16 if device.type == "cpu" else 256
        if settings.has_large_feature_maps:
            self.batch_size //= 8

    def build_network(self, machine_count: int) -> Network:
        """Return an untrained network for machine_count machines."""
        settings = self.settings
        band_count = settings.features.bands
        network: Network
        if settings.model == "udasd":
            network = Diffusion(machine_count, band_count, settings.unet, settings.noise)
        else:
            network = AUTOENCODERS[settings.model](machine_count, band_count, settings.autoencoder)
        move_network(network, self.device)
        return network.eval()

    # The stages

    def observe(self, window: Window, names: Sequence[str]) -> tuple[Observation, str]:
        """Return a window's spectrogram and which of names it is. If unusable, raise InputError."""
        observation = observe_window(window, self.settings.features, self.device)
        name = names[0]
        if len(names) > 1:
            name = identify_machine(observation, names, self.machines, self.shared_precision)
        self.machines[name].check_observation(observation, self.settings.features)
        return observation, name

    def rescale(self, spectrograms: Tensor, machine: Machine) -> Tensor:
        """Turn (clips, bands, frames) in decibels into the network's input, of the same shape."""
        x = spectrograms.to(self.device).float()
        x = compensate_gain(x, machine.level_db, self.settings.gain_db)
        return x.sub_(machine.band_offsets.to(self.device)).div_(machine.divisor)

    @torch.inference_mode()
    def compute_residual(self, x: Tensor, machine: Machine, settings: Settings) -> Tensor:
        """Return x, (clips, bands, frames), minus its reconstruction as this machine."""
        if not self.networks:  # the control has no reconstruction
            return x
        network = self.networks[machine.network]
        slots = torch.full((len(x),), machine.slot, device=self.device)
        with disable_tf32(self.device), use_precision(self.device, settings.mixed_scoring):
            if isinstance(network, Diffusion):
                return x - network.reconstruct(x, slots, settings.sampler, settings.seed)
            return network.residual(x, slots)

    def pool_residuals(self, spectrograms: Sequence[Tensor], machine: Machine) -> Pooled:
        """Rescale, reconstruct and pool spectrograms, each of the same (bands, frames)."""
        x = self.rescale(torch.stack(tuple(spectrograms)), machine)
        residual = self.compute_residual(x, machine, self.settings)
        return pool(x, residual, self.settings.scoring, machine.divisor)

    def score_observations(self, observations: Sequence[Observation], name: str) -> list[float]:
        """Return the anomaly scores of windows of one length, as the named machine."""
        machine = self.machines[name]
        pooled = self.pool_residuals([item.spectrogram for item in observations], machine)
        features = self.settings.features
        fractions = [[machine.compute_frame_fraction(item, features)] for item in observations]
        scorer = machine.scorer(observations[0].seconds)
        scores = scorer.score(pooled, torch.tensor(fractions)).tolist()
        return [
            apply_limits(score, machine, item.seconds, item.level_db, item.high_bands_db)
            for score, item in zip(scores, observations, strict=True)
        ]

    def score_observation(self, observation: Observation, name: str) -> float:
        """Return the anomaly score of one window, as the named machine."""
        return self.score_observations([observation], name)[0]

    # Recordings

    @cached_property
    def shared_precision(self) -> Tensor:
        return compute_shared_precision(self.machines)

    def iterate_observations(
        self, source: Source, machine: str | None, recording: Recording
    ) -> Iterator[Observation]:
        """Yield a recording's usable windows. Its machine and its problems go to recording."""
        try:
            path = source if isinstance(source, Path) else None
            names, recording.inferred = find_candidates(path, machine, self.machines)
            recording.machine = names[0] if len(names) == 1 else ""
            lengths = [length for name in names for length in self.machines[name].scorers]
            has_usable_window = False
            with open_source(source) as stream:
                for window in split_windows(stream, self.settings.channel, lengths):
                    try:
                        observation, recording.machine = self.observe(window, names)
                    except InputError as error:
                        recording.invalid_windows.append((window.start, str(error)))
                        continue
                    names = [recording.machine]
                    has_usable_window = True
                    yield observation
            if not has_usable_window:
                recording.status = recording.invalid_windows[0][1]
        except InputError as error:
            recording.status = str(error)

    def judge_all(self, sources: Sequence[Source], machine: str | None = None) -> list[Verdict]:
        """Judge several recordings. Windows of one machine and one length share a batch."""
        recordings = [Recording() for _ in sources]
        tasks = (
            (recording, observation)
            for source, recording in zip(sources, recordings, strict=True)
            for observation in self.iterate_observations(source, machine, recording)
        )
        for batch in batched(tasks, self.batch_size):
            groups = groupby(batch, lambda task: (task[0].machine, task[1].spectrogram.shape))
            for (name, _), group in groups:
                owners, observations = zip(*group, strict=True)
                scores = self.score_observations(observations, name)
                for owner, observation, score in zip(owners, observations, scores, strict=True):
                    owner.add_score(observation, score)
        return [
            finalise_verdict(
                recording,
                self.machines.get(recording.machine),
                self.settings,
                partial(self.score_observations, name=recording.machine),
            )
            for recording in recordings
        ]

    def judge(self, sound: object, rate: int | None = None, machine: str | None = None) -> Verdict:
        """Judge a file, or an array of samples at rate. If it is unusable, raise InputError."""
        if isinstance(sound, str | Path):
            source: Source = Path(sound)
        elif rate:
            source = ArraySource(sound, int(rate))
        else:
            raise InputError("an array of samples needs its rate")
        (verdict,) = self.judge_all([source], machine)
        if verdict.status != "ok":
            raise InputError(verdict.status)
        return verdict

    # The model file

    def trace_probe(self, samples: Tensor) -> dict[str, Tensor]:
        """Return each stage's output for samples, as the last machine."""
        machine = next(reversed(self.machines.values()))
        return probes.trace_probe(
            samples, self.settings, machine, self.rescale, self.compute_residual
        )

    def encode(self) -> bytes:
        """Return the content of model.pt."""
        weights = [network.state_dict() for network in self.networks]
        probe = self.trace_probe(probes.synthesise_probe())
        content = model_file.ModelFile(self.settings, self.machines, weights, self.record, probe)
        return model_file.encode_model(content)

    def save(self, run: str | Path, overwrite: bool = False) -> None:
        """Write RUN/model.pt. Without overwrite, an existing one raises FileExistsError."""
        write_atomically(Path(run) / "model.pt", self.encode(), replace=overwrite)

    @classmethod
    def load_unchecked(cls, run: str | Path, device: str | None) -> tuple["Detector", str | None]:
        """Load a run. Also return the first stage whose code was edited since, if any."""
        content = model_file.read_model(model_file.find_model_path(run))
        detector = cls(content.settings, select_device(device))
        detector.machines = content.machines
        detector.record = content.record
        for index, weights in enumerate(content.weights):
            machine_count = sum(machine.network == index for machine in content.machines.values())
            network = detector.build_network(machine_count)
            shapes = {key: value.shape for key, value in network.state_dict().items()}
            if shapes != {key: value.shape for key, value in weights.items()}:
                return detector, "network's layers"
            network.load_state_dict(weights)
            detector.networks.append(network)
        if not content.probe:
            return detector, None
        traced = detector.trace_probe(content.probe["samples"])
        return detector, probes.find_changed_stage(content.probe, traced)

    @classmethod
    def load(
        cls, run: str | Path, device: str | None = None, channel: int | None = None
    ) -> "Detector":
        """Load a run directory or a model.pt, optionally for another device or channel."""
        detector, changed_stage = cls.load_unchecked(run, device)
        if changed_stage:
            raise InputError(probes.describe_change(run, changed_stage))
        if channel is not None:
            detector.settings = apply_changes(detector.settings, {"channel": channel})
        return detector
