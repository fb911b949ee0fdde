"""Rated peaks by device name, from gpu_peaks.csv, where each figure has its source beside it."""

import csv
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

# The SMs of each MIG profile, as `nvidia-smi mig -lgip` lists them, by the SMs of the whole card. Only a bare name
# needs this: a live slice reports its own SM count.
_MIG_SMS = {
    108: {"1g": 14, "2g": 28, "3g": 42, "4g": 56, "7g": 98},  # A100
    132: {"1g": 16, "1g.20gb": 26, "1g.35gb": 26, "1g.36gb": 26, "2g": 32, "3g": 60, "4g": 64},  # H100, H200, GH200
    148: {"1g": 18, "1g.45gb": 30, "2g": 36},  # B200
}
_FOUR_UNIT_CARDS = (56, 188)  # the A30 and the RTX PRO 6000 split into four units, all others into seven


class Peak(NamedTuple):
    """Dense FLOP/s in 16 bits, and how much faster the narrower formats are."""

    flops: float
    fp8_speedup: float = 2.0  # every card with FP8 units is rated at twice its BF16 figure, give or take rounding
    fp4_speedup: float = 4.0  # as on most cards with FP4 units; it is 6 on a GB300 and 8 on a GeForce

    def speedup(self, bits: int) -> float:
        """The peak for operands of that width, over `flops`. Wider types are held to the 16-bit peak, as MFU is."""
        if bits <= 4:
            return self.fp4_speedup
        return self.fp8_speedup if bits <= 8 else 1.0


def peak_flops(device_name: str) -> float | None:
    """Dense BF16 FLOP/s (FP16 on cards without BF16) of the device that NVML names so, or None if it is unknown."""
    peak = rated_peak(device_name)
    return peak.flops if peak else None


def rated_peak(device_name: str, sm_count: int | None = None) -> Peak | None:
    card, _, profile = _plain(device_name).partition(" mig ")
    row = _table().get(card)
    if row is None or not row["fp16_tflops"]:
        return None
    tflops = float(row["bf16_tflops"] or row["fp16_tflops"])
    share = _slice_share(profile, int(row["sm_count"] or 0), sm_count) if profile else 1.0
    if share is None:
        return None
    fp8, fp4 = float(row["fp8_tflops"] or 2 * tflops), float(row["fp4_tflops"] or 4 * tflops)
    return Peak(float(f"{tflops}e12") * share, fp8 / tflops, fp4 / tflops)


def _slice_share(profile: str, card_sms: int, slice_sms: int | None) -> float | None:
    match = re.fullmatch(r"(([1-7])g)\.\d+gb", profile.split("+")[0])
    if slice_sms is None and match:
        listed = _MIG_SMS.get(card_sms, {})
        slice_sms = listed.get(match[0]) or listed.get(match[1])
        if slice_sms is None:  # the nominal share, from NVIDIA's MIG guide
            return int(match[2]) / (4 if card_sms in _FOUR_UNIT_CARDS else 7)
    return slice_sms / card_sms if slice_sms and card_sms else None


def _plain(name: str) -> str:
    """Whole names must match (an L40S is no L4), but drivers differ in case, spacing and the vendor's prefix."""
    return " ".join(name.lower().split()).removeprefix("nvidia ")


@cache
def _table() -> dict[str, dict[str, str]]:
    lines = files(__package__).joinpath("gpu_peaks.csv").read_text(encoding="utf-8").splitlines()
    return {_plain(row["nvml_name"]): row for row in csv.DictReader(lines)}
