"""Learn each machine's normal sound: python train.py DATA... --out RUN

train_detector is the paper's training procedure, from top to bottom.
"""

import argparse
import math
import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoencoders import Autoencoder
from detector import Detector
from pipeline import VERSION, adaptation, calibration, distributed, probes, training_data
from pipeline.checkpoints import Checkpoint, RunDirectory
from pipeline.console import ArgumentParser, Progress, log_message, run_command
from pipeline.devices import select_device, use_precision
from pipeline.errors import InputError
from pipeline.machines import Machine
from pipeline.metrics import get_machine_type
from pipeline.model_file import find_model_path
from pipeline.outliers import screen_segments
from pipeline.settings import apply_changes, apply_refit_changes, get_preset, parse_setting
from pipeline.training_data import Segment, SegmentsByMachine, TrainingInput
from presets import NEW_EMBEDDING, PRESETS, TrainingConfig, flatten_settings, replace_settings
from scoring import fit_scorer
from udasd import Diffusion

LOG_INTERVAL = 20  # steps; the device is synchronised only this often


# Training a network (Section 2.2)


class CropSampler:
    """Draws random crops from spectrograms, each (bands, frames) and of machine slots[i].

    rescale(spectrogram, i) returns the network's input for spectrograms[i], on the device.
    """

    def __init__(
        self,
        spectrograms: Sequence[Tensor],
        slots: Sequence[int],
        rescale: Callable[[Tensor, int], Tensor] = lambda spectrogram, index: spectrogram,
    ) -> None:
        device = rescale(spectrograms[0], 0).device
        lengths = torch.tensor([spectrogram.shape[1] for spectrogram in spectrograms])
        shape = (int(lengths.sum()), len(spectrograms[0]))
        self.frames = torch.empty(shape, dtype=torch.float16, device=device)
        for index, rows in enumerate(self.frames.split(lengths.tolist())):
            rows.copy_(rescale(spectrograms[index], index).T)
        self.lengths = lengths.to(device)
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.slots = torch.tensor(slots, device=device)

    def sample_batch(self, batch_size: int, frame_count: int) -> tuple[Tensor, Tensor]:
        """Return crops, (batch_size, bands, frame_count), and their slots. Short sound repeats."""
        device = self.frames.device
        positions = torch.randint(len(self.frames), (batch_size,), device=device)
        indices = torch.searchsorted(self.starts, positions, right=True) - 1  # all sound equally
        lengths = self.lengths[indices, None]
        start_counts = (lengths - frame_count + 1).clamp(min=0)
        starts = (torch.rand(batch_size, 1, device=device) * start_counts).long()
        offsets = (starts + torch.arange(frame_count, device=device)) % lengths
        return self.frames[self.starts[indices, None] + offsets].float().mT, self.slots[indices]


def get_learning_rate(step: int, step_count: int, config: TrainingConfig) -> float:
    """Return the learning rate at a step: a linear warm-up, then a cosine decay."""
    if not config.cosine:
        return config.learning_rate
    warm_up = (step + 1) / min(0.05 * step_count, 500)
    decay = (1 + math.cos(math.pi * step / step_count)) / 2
    return config.learning_rate * min(warm_up, decay)


def train_network(
    network: nn.Module,
    sampler: CropSampler,
    config: TrainingConfig,
    seed: int = 0,
    checkpoint: Checkpoint | None = None,
) -> list[float]:
    """Minimise network's loss (Eq. 5), and return its mean over every LOG_INTERVAL steps."""
    rank = distributed.get_rank()
    world_size = distributed.get_world_size()
    device = sampler.frames.device
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    parameter_count = sum(parameter.numel() for parameter in parameters)
    ema_parameters = [parameter.detach().clone() for parameter in parameters] if config.ema else []
    beta2 = 0.99 if config.cosine and not config.ema else 0.999  # a short training adapts faster
    optimiser = torch.optim.AdamW(
        parameters, betas=(0.9, beta2), weight_decay=config.weight_decay, fused=True
    )
    step_count = config.count_steps(len(sampler.frames))
    batch_size = max(config.batch // world_size, 2)

    losses: list[float] = []
    checkpoint = checkpoint or Checkpoint(None)
    if state := checkpoint.load():
        network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        ema_parameters = [parameter.to(device) for parameter in state["ema"]]
        losses = state["losses"]
        log_message(f"continuing from step {min(len(losses) * LOG_INTERVAL, step_count)}")

    compute_loss = nn.parallel.DistributedDataParallel(network) if world_size > 1 else network
    network.train()
    progress = Progress("step", step_count, len(losses) * LOG_INTERVAL)
    for first_step in range(len(losses) * LOG_INTERVAL, step_count, LOG_INTERVAL):
        torch.manual_seed(hash((seed, rank, first_step)))  # so that resuming changes nothing
        steps = range(first_step, min(first_step + LOG_INTERVAL, step_count))
        loss_sum = torch.zeros((), device=device)
        for step in steps:
            x_0, slots = sampler.sample_batch(batch_size, config.crop)
            with use_precision(device, config.mixed):
                loss = compute_loss(x_0, slots)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimiser.param_groups[0]["lr"] = get_learning_rate(step, step_count, config)
            optimiser.step()
            loss_sum += loss.detach()
            if config.ema:  # a lower decay at first, or a short run keeps its random weights
                decay = min(config.ema, (1 + step) / (10 + step))
                torch._foreach_lerp_(ema_parameters, [p.detach() for p in parameters], 1 - decay)

        losses.append(float(loss_sum) / len(steps))
        if not math.isfinite(losses[-1]):
            raise InputError("training diverged: lower learning_rate")
        if rank == 0:
            progress.update(steps.stop, f", loss {losses[-1]:.4f}")
            if steps.stop == step_count or checkpoint.is_due(parameter_count):
                state = {"network": network.state_dict(), "optimiser": optimiser.state_dict()}
                checkpoint.save(state | {"ema": ema_parameters, "losses": losses})

    for parameter, ema_parameter in zip(parameters, ema_parameters, strict=False):
        parameter.detach().copy_(ema_parameter)
    network.eval()
    return losses


def train_machine_group(
    detector: Detector, title: str, group: SegmentsByMachine, run: RunDirectory
) -> None:
    """Train a new network on a group of machines or, in a unified one, only their embeddings."""
    settings = detector.settings
    networks = detector.networks
    config = settings.training
    first_slot = 0
    torch.manual_seed(settings.seed)
    if settings.unified and networks and isinstance(networks[0], Diffusion):
        first_slot = len(detector.machines)
        config = replace_settings(config, NEW_EMBEDDING)
        embeddings = networks[0].requires_grad_(False).projector.table.weight
        embeddings = torch.cat([embeddings, embeddings.mean(0).expand(len(group), -1)])
        networks[0].projector.table = nn.Embedding.from_pretrained(embeddings, freeze=False)
    elif settings.model != "spectrum":
        networks.append(detector.build_network(len(group)))

    if networks and isinstance(networks[-1], Autoencoder):
        config = replace(config, crop=networks[-1].frames)
    frame_count = sum(item.spectrogram.shape[1] for items in group.values() for item in items)
    config = replace(config, steps=config.count_steps(frame_count))
    # To save memory, the sampler gets no more sound than training can draw.
    stride = math.ceil(frame_count / (config.steps * config.batch * config.crop))

    spectrograms = []
    machines: list[Machine] = []  # of each spectrogram
    for slot, (name, segments) in enumerate(group.items(), first_slot):
        machine = calibration.create_machine(segments, settings, len(networks) - 1, slot)
        detector.machines[name] = machine
        network_keys = set(machine.network_keys)
        selected = [item.spectrogram for item in segments if item.key in network_keys]
        spectrograms += selected[:: min(stride, 1 + len(selected) // 200)]
        machines += [machine] * (len(spectrograms) - len(machines))
    if not networks:
        return

    log_message(f"training on {title}")
    if settings.model != "udasd" and settings.autoencoder.conditioned and len(group) == 1:
        log_message(f"{title} has one ID, so it trains on matching IDs only")
    slots = [machine.slot for machine in machines]
    sampler = CropSampler(spectrograms, slots, lambda x, i: detector.rescale(x, machines[i]))
    checkpoint = run.get_checkpoint(len(networks))
    losses = train_network(networks[-1], sampler, config, settings.seed, checkpoint)
    detector.record.setdefault("losses", {}).setdefault(title, losses)


# Fitting the scorers (Section 2.3)


def create_crop_pooler(detector: Detector, machine: Machine) -> calibration.CropPooler:
    """Return a function that crops a machine's segments, reconstructs them, and pools them."""
    return partial(
        calibration.pool_crops,
        settings=detector.settings,
        pool_residuals=partial(detector.pool_residuals, machine=machine),
        device=detector.device,
    )


def fit_machine_scorers(detector: Detector, name: str, segments: list[Segment]) -> str:
    """Fit a machine's GMM or neighbours, and thresholds. Return a report of its outliers."""
    settings = detector.settings
    machine = detector.machines[name]
    network_keys = set(machine.network_keys)
    # A user who adds a clip to a trained machine, as after a false alarm, has listened to it.
    if machine.scorers:
        keys = {segment.key for segment in segments}
        added_keys = keys - set(machine.scorer_keys) - network_keys
        if not adaptation.is_minority(added_keys, keys):
            added_keys = set()
        machine.verified_keys = sorted(added_keys | (keys & set(machine.verified_keys)))
    is_added = torch.tensor([item.key in machine.verified_keys for item in segments])
    is_verified_normal = is_added | torch.tensor([item.is_target_domain for item in segments])
    # A network that can memorise its clips is calibrated only on those that it never saw.
    is_held_out = torch.tensor([item.key not in network_keys for item in segments])
    is_calibration = is_held_out if settings.training.hold_out else torch.ones_like(is_held_out)

    lengths = calibration.select_lengths(segments, settings)
    pool_crops = create_crop_pooler(detector, machine)
    all_crops = [
        crops
        for crops in pool_crops(segments, lengths, training_data.MIN_SEGMENTS)
        if is_calibration[crops.segment_indices].sum() > 1
    ]
    if not all_crops:
        raise InputError(f"{name}: give the clips that were held out from the network, or new ones")
    is_kept, report = screen_segments(
        name, segments, all_crops, is_verified_normal, settings.scoring
    )

    machine.scorers = {}
    for crops in all_crops:
        seconds, indices, pooled = crops.select(is_kept)
        if len(indices.unique()) > 2 and is_calibration[indices].sum() > 1:
            scorer = fit_scorer(
                pooled, settings.scoring, settings.seed, indices, is_calibration[indices]
            )
            if is_added[indices].any() and settings.scoring.scorer == "knn":
                scorer = adaptation.add_normal_examples(scorer, crops.select(is_added).pooled)
            machine.scorers[seconds] = scorer
    kept_segments = [item for item, kept in zip(segments, is_kept, strict=True) if kept]
    machine.scorer_keys = [segment.key for segment in kept_segments]
    calibration.fit_machine_limits(machine, kept_segments, settings)
    return report


# The whole procedure


def create_detector(
    model: str | None,
    preset: str | None,
    base: str | Path | None,
    device: str | None,
    changes: dict[str, object],
) -> tuple[Detector, set[str]]:
    """Return an empty detector or the run base, and the changes that outdate its scorers."""
    if base is None:
        settings = apply_changes(get_preset(model or "udasd", preset or "fast"), changes)
        return Detector(settings, select_device(device)), set()

    detector, changed_stage = Detector.load_unchecked(base, device)
    if changed_stage and not changed_stage.startswith(probes.SCORING_STAGES):
        raise InputError(probes.describe_change(base, changed_stage))
    if model or preset:
        preset_settings = get_preset(model or detector.settings.model, preset or "fast")
        changes = flatten_settings(preset_settings) | changes
    detector.settings, changed = apply_refit_changes(detector.settings, changes)
    if changed_stage:
        changed.add(changed_stage)
    return detector, changed


def train_detector(
    data: TrainingInput,
    out: str | Path | None = None,
    *,
    rate: int | None = None,
    model: str | None = None,
    preset: str | None = None,
    base: str | Path | None = None,
    adapt: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    **changes: object,
) -> Detector:
    """Train a detector on normal sound, save it in the directory out if given, and return it.

    data is one or more paths, or a dict from each machine's name to its paths or its arrays at
    rate. The other arguments are train.py's options: base is --from, and changes are settings.
    """
    if base and out and find_model_path(base).resolve() == Path(out, "model.pt").resolve():
        raise InputError(f"{out}: --from reads one run and writes another")
    if adapt and not base:
        raise InputError("--adapt needs --from RUN")
    distributed.select_local_gpu()
    detector, changed = create_detector(model, preset, base, device, changes)
    run = RunDirectory(Path(out) if out else None, overwrite)

    # 1. Load the normal recordings as log-Mel spectrograms.
    sources = training_data.find_sources(data, rate, detector.machines)
    adaptation.check_refit(detector.machines.keys(), sources.by_machine.keys(), changed, adapt)
    if not base and "top_hz" not in changes:
        top_hz = training_data.select_top_hz(sources, detector.settings)
        detector.settings = apply_changes(detector.settings, {"top_hz": top_hz})
    settings = detector.settings
    may_add = not adapt and not changed
    segments_by_machine, unusable_count = training_data.load_segments(
        sources,
        settings,
        check_channel=not base and "channel" not in changes,
        min_counts=dict.fromkeys(detector.machines, 1) if may_add else {},
    )
    run.start_job(settings, segments_by_machine, list(detector.machines))

    # 2. Train one network on all new machines (UD-ASD-U), or one on each type (UD-ASD-S).
    groups: dict[str, SegmentsByMachine] = defaultdict(dict)
    for name, segments in segments_by_machine.items():
        if name not in detector.machines:
            groups["all machines" if settings.unified else get_machine_type(name)][name] = segments
    with distributed.join_process_group(detector.device):
        for title, group in groups.items():
            train_machine_group(detector, title, group, run)
    if distributed.get_rank() > 0:
        return detector

    # 3. Pool each machine's residuals, fit its scorers on them, and set its thresholds.
    progress = Progress("calibrating", len(segments_by_machine))
    reports = []
    for name, segments in segments_by_machine.items():
        machine = detector.machines[name]
        update = (name, machine, segments, create_crop_pooler(detector, machine))
        if adapt:
            reports.append(adaptation.adapt_machine(*update, settings.features))
        elif may_add and adaptation.is_addition(machine, segments):
            reports.append(adaptation.extend_machine(*update))
        else:
            adaptation.report_lost_clips(name, machine, segments)
            reports.append(fit_machine_scorers(detector, name, segments))
        progress.update(len(reports))
    for report in reports:
        log_message(report)

    # 4. Save.
    versions = {"udasd": VERSION, "python": platform.python_version()}
    detector.record["versions"] = versions | {"torch": str(torch.__version__)}
    detector.record["clips"] = {name: len(m.scorer_keys) for name, m in detector.machines.items()}
    detector.record["unusable_files"] = unusable_count
    run.save_model(detector.encode())
    return detector


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = ArgumentParser("Learn each machine's normal sound.")
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", type=Path, help="files or directories of normal sound")
    add("--out", metavar="RUN", type=Path, required=True, help="the directory for model.pt")
    add("--model", choices=PRESETS, help="default: udasd; spectrum is the control, with no network")
    add("--preset", choices=("fast", "paper"), help="default: fast; paper is for a GPU")
    add("--from", dest="base", metavar="RUN", type=Path, help="add to a run, or refit it")
    add("--adapt", action="store_true", help="with --from: DATA is the new normal sound")
    add("--false-alarm-rate", metavar="P", type=float, help="of normal clips; default: 0.05")
    add("--steps", metavar="N", type=int, help="default: depends on the amount of sound")
    add("--seed", metavar="N", type=int)
    add("--channel", metavar="N", type=int, help="counted from 0, the default")
    add("--set", metavar="NAME=VALUE", nargs="+", action="extend", default=[], help="any setting")
    add("--device", metavar="D", help="default: cuda if available, else cpu")
    add("--overwrite", action="store_true", help="replace the run in RUN")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run train.py, and return its exit status."""
    args = parse_args(argv)
    options: dict[str, Any] = dict(map(parse_setting, args.set))
    for name in ("false_alarm_rate", "steps", "seed", "channel"):
        if vars(args)[name] is not None:
            options[name] = vars(args)[name]
    arguments = {name: vars(args)[name] for name in ("model", "preset", "base", "adapt", "device")}
    detector = train_detector(args.data, args.out, overwrite=args.overwrite, **arguments | options)
    if unusable_count := detector.record.get("unusable_files"):
        log_message(f"{unusable_count} unusable files were left out")
        return 2
    return 0


def run_cli() -> int:
    """The entry point of udasd-train."""
    return run_command(main)


if __name__ == "__main__":
    raise SystemExit(run_cli())
