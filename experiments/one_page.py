"""UD-ASD in one page, on synthetic sound: python -m experiments.one_page"""

import numpy as np
import torch

from evaluate import compute_auc
from experiments.synth import FAULTS, generate_clip
from features import fit_normalisation, log_mel
from gmm import compute_log_likelihood, fit_gmm
from presets import build_settings
from train import CropSampler, train_network
from udasd import Diffusion

settings = build_settings(steps=300)  # our small UNet; preset="paper" gives the paper's
machine_types = list(FAULTS)
rng = np.random.default_rng(0)
torch.manual_seed(0)


def generate_spectrograms(machine_type: str, faults: list[str]) -> torch.Tensor:
    """Return a log-Mel spectrogram, (bands, frames), for each of faults. "" is normal."""
    clips = [generate_clip(machine_type, "id_00", rng, fault, severity=0.5) for fault in faults]
    return log_mel(torch.from_numpy(np.stack(clips)).float(), settings.features)


# 1. Log-Mel spectrograms, rescaled by the normal ones. Only normal clips are trained on.
train_clips = []
test_clips = []
for machine_type in machine_types:
    normal = generate_spectrograms(machine_type, [""] * 60)
    offsets, divisor = fit_normalisation(torch.cat(list(normal), dim=1), settings.rescale)
    test = generate_spectrograms(machine_type, [""] * 30 + list(FAULTS[machine_type]) * 10)
    train_clips.append((normal - offsets) / divisor)
    test_clips.append((test - offsets) / divisor)
labels = [0] * 30 + [1] * 30

# 2. One diffusion model for all machines, conditioned on the machine (Eq. 1 to 5).
model = Diffusion(len(machine_types), settings.features.bands, settings.unet, settings.noise)
machine_ids = [index for index, clips in enumerate(train_clips) for _ in clips]
train_network(model, CropSampler(list(torch.cat(train_clips)), machine_ids), settings.training)


@torch.no_grad()
def pool_residuals(x_0: torch.Tensor, machine_id: int) -> torch.Tensor:
    """Reconstruct (clips, bands, frames) as normal (Eq. 8), and average the error over time."""
    machine = torch.full((len(x_0),), machine_id)
    residual = x_0 - model.reconstruct(x_0, machine, settings.sampler, seed=0)
    return residual.mean(dim=2).double()


# 3. A GMM of each machine's normal residuals. The score is the negative log-likelihood.
for machine_id, machine_type in enumerate(machine_types):
    normal_vectors = pool_residuals(train_clips[machine_id], machine_id)
    mixture = fit_gmm(normal_vectors, 2, shrinkage=0.4)  # shrunk, because 60 clips are few
    scores = -compute_log_likelihood(mixture, pool_residuals(test_clips[machine_id], machine_id))

    # 4. AUC, and pAUC up to 10% false positives.
    auc = compute_auc(labels, scores)
    pauc = compute_auc(labels, scores, max_fpr=0.1)
    print(f"{machine_type:8} AUC {100 * auc:5.1f}   pAUC {100 * pauc:5.1f}")
