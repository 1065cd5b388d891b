"""The papers' reported accuracies, and the conditions under which they were measured."""

from typing import TypedDict

from vidprep.trainer.config import Config
from vidprep.trainer.models import MODELS

_PTSM_CONDITIONS = "Zhang et al. (2022), ResNet-50 from Kinetics, apparently the best epoch on the reported clips; "
_CONDITIONS = {
    "rwf2000": _PTSM_CONDITIONS + "probably the official split",
    "hockey": _PTSM_CONDITIONS + "an unpublished split, probably 800/200",
    "crowd": _PTSM_CONDITIONS + "an unpublished split, probably 148/98",
    "expanded": _PTSM_CONDITIONS + "their own unpublished set, so not comparable",
    "sthv1": "Zhou and Yi (2023), ResNet-50, 8 frames, one centre view on val; our TPENet is a reconstruction",
}
# Top-1 in percent, by shift pattern: the P-TSM paper's Tables 2, 3 and 4.
_TOP1_BY_SHIFT_PATTERN = {
    "rwf2000": {
        "0000": 84, "1000": 83.5, "0100": 84, "0010": 87.75, "0001": 86.75, "1100": 86.25, "1010": 87.75, "1001": 87,
        "0110": 87.75, "0101": 87.25, "0011": 86.25, "1110": 91, "1101": 88.75, "1011": 89, "0111": 88.75, "1111": 88,
        "2110": 89.25, "1210": 88, "1120": 89.25, "2210": 88.25, "2120": 89, "1220": 88.25, "2220": 88.75, "2222": 89,
    },
    "hockey": {"1111": 97.5, "2222": 98.05, "1110": 98.5},
    "crowd": {"1111": 95.95, "2222": 96.939, "1110": 96.939},
    "expanded": {"1111": 94.6, "2222": 94.8, "1110": 95.8},
    "sthv1": {"0000": 20.1, "1111": 45.6},
}  # fmt: skip
# Top-1 in percent, by position and number of groups.
_TPENET_STHV1_TOP1 = {("b", 4): 47.6, ("c", 4): 47.0, ("b", 2): 46.8}


class PublishedResult(TypedDict):
    """A paper's top-1 accuracy as a fraction, and the conditions under which it was measured."""

    top1: float
    conditions: str


def find_published_result(config: Config, dataset_name: str) -> PublishedResult | None:
    top1_percent = None
    if config.model == "tpenet":
        if dataset_name == "sthv1":
            top1_percent = _TPENET_STHV1_TOP1.get((config.position, config.groups))
    elif config.model in MODELS:
        shift_pattern = config.shift or MODELS[config.model]
        top1_percent = _TOP1_BY_SHIFT_PATTERN.get(dataset_name, {}).get(shift_pattern)
    if top1_percent is None:
        return None
    return {"top1": top1_percent / 100, "conditions": _CONDITIONS[dataset_name]}
