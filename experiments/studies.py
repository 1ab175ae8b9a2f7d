"""The variants that each study compares, and the published results that are known."""

from itertools import product
from typing import NamedTuple


class Variant(NamedTuple):
    """One row of a study."""

    name: str  # for --rows
    title: str
    settings: str = ""  # as for --set
    model: str = "udasd"
    base: str = ""  # the name of the variant whose network it reuses


# Reported for the DCASE 2022 development set, by variant. The paper's text holds no scores.
UDASD_PUBLISHED = {
    "unified": "Hmean AUC 77.16, Hmean pAUC 62.80, source AUC 79.83",
    "separate": "Hmean AUC 73.72, Hmean pAUC 60.28",
    "l1": "source AUC 73.97",
    "l2": "source AUC 74.41",
}
# Reported AUC, or AUC / pAUC, by year, variant and machine type.
PUBLISHED_BY_TYPE = {
    2022: {"unified": {"bearing": "68.37"}, "separate": {"bearing": "81.54"}},
    2020: {
        "baseline": {
            "fan": "65.83 / 52.45",
            "pump": "72.89 / 59.99",
            "slider": "84.76 / 66.53",
            "valve": "66.28 / 50.98",
        },
        "idccae": {
            "fan": "71.05 / 70.33",
            "pump": "76.63 / 67.90",
            "slider": "90.99 / 84.14",
            "valve": "74.73 / 61.18",
        },
        "idclstm": {
            "fan": "67.66 / 65.83",
            "pump": "78.29 / 69.67",
            "slider": "82.62 / 74.48",
            "valve": "62.98 / 59.71",
        },
    },
}
# The paper's training time, inference time and memory.
PUBLISHED_COSTS = {"idccae": "1 h 27 min, 3.19 s, 8 MiB", "idclstm": "3 min 49 s, 15.4 s, 64 MiB"}

CONTROL = Variant("control", "control: no network", model="spectrum")
PAPER_SCORER = "scorer=gmm pooling=mean components=2 shrinkage=0"


def list_udasd_variants(preset: str) -> list[Variant]:
    """Return UD-ASD's comparison and ablations, and the start timesteps that it does not state."""
    refits = [("l1", "L1 score", "scorer=l1"), ("l2", "L2 score", "scorer=l2")]
    if preset == "paper":
        refits += [
            ("one-step", "one step (Eq. 8)", "ddim_steps=1"),
            ("ancestral", "ancestral (Eq. 7)", "ancestral=true"),
            ("no-noise", "one step, no noise added", "ddim_steps=1 add_noise=false"),
        ]
        levels = [50, 100, 150, 250, 400]
    else:
        refits += [
            ("gmm", "the paper's pooling and GMM", PAPER_SCORER),
            ("one-step", "noise added, one step (Eq. 8)", "add_noise=true"),
            ("ddim", "noise added, 10 DDIM steps", "add_noise=true ddim_steps=10"),
        ]
        levels = [4, 25, 80]
    refits += [(f"level-{level}", f"from t = {level}", f"level={level}") for level in levels]
    return [
        Variant("unified", "UD-ASD-U: one network"),
        Variant("separate", "UD-ASD-S: a network for each type", "unified=false"),
        CONTROL,
        *(Variant(name, title, settings, base="unified") for name, title, settings in refits),
    ]


def list_autoencoder_variants(include_grid: bool) -> list[Variant]:
    """Return the second paper's comparison, with and without conditioning, and its grid."""
    variants = [Variant("baseline", "challenge baseline", model="ae")]
    grid = list(product((0.9, 0.75, 0.5), (0, 2.5, 5, 10))) if include_grid else []
    for model, title in (("idccae", "IDCCAE"), ("idclstm", "IDC-LSTM-AE")):
        variants.append(Variant(model, title, model=model))
        plain_title = f"{title}, no conditioning"
        variants.append(Variant(f"{model}-plain", plain_title, "conditioned=false", model))
        for alpha, constant in grid:
            name = f"{model}-{alpha}-{constant}"
            grid_title = f"{title}, alpha {alpha}, C {constant}"
            variants.append(Variant(name, grid_title, f"alpha={alpha} constant={constant}", model))
    return [*variants, CONTROL]


def list_ladder_variants() -> list[Variant]:
    """Return the steps from the paper's recipe to the default. Each is a change to "fast"."""
    paper_recipe = (
        "bands=256 hop=626 centred=true low_hz=0 top_hz=8000 gain_db=0 rescale=range"
        " widths=32,64,128 blocks=1 attention_from=2 heads=4 groups=8 patch=4,4 kernel=3,3"
        " crop=64 batch=8 steps=4000 learning_rate=0.001 top_level=1000 steady=0 level=200"
        f" add_noise=true suspects=0 {PAPER_SCORER}"
    )
    poolings_by_row = {
        "knn": ("nearest neighbours", "mean"),
        "halves": ("and low_deficit and input_high_mean", "low_deficit,input_high_mean"),
        "peak": ("and input_peak", "input_peak"),
        "modulation": ("and modulation", "modulation"),
        "default": ("and tone and min_flux: the default", "tone,min_flux"),
    }
    poolings = []
    refits = []
    for name, (title, added_poolings) in poolings_by_row.items():
        poolings.append(added_poolings)
        settings = f"scorer=knn shrinkage=0.3 components=1 pooling={','.join(poolings)}"
        refits.append(Variant(name, title, settings, base="steady"))
    return [
        Variant("paper", "the paper's recipe, small UNet, one step", paper_recipe),
        Variant("l1", "(the same with the L1 score)", "scorer=l1", base="paper"),
        Variant("l2", "(the same with the L2 score)", "scorer=l2", base="paper"),
        Variant("no-noise", "no noise added", "add_noise=false", base="paper"),
        Variant("network", "our features, UNet and timesteps", f"steady=0 {PAPER_SCORER}"),
        Variant("steady", "steady noise in training", PAPER_SCORER),
        *refits,
        CONTROL,
    ]
