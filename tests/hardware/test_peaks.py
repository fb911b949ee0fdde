import csv
from importlib.resources import files

import pytest

from lightning_throughput import peak_flops
from lightning_throughput.hardware.peaks import Peak, rated_peak


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40S", 362.05e12),
        ("NVIDIA H20", 148e12),
        ("NVIDIA H200", 989.4e12),
        ("AMD Instinct MI350X", 2306.9e12),
        ("AMD Instinct MI300A", 980.6e12),
        ("Tesla T4", 65e12),
        ("A100-SXM4-40GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 312e12 * 14 / 108),
        ("NVIDIA A100-SXM4-80GB MIG 7g.80gb", 312e12 * 98 / 108),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", 989.4e12 * 16 / 132),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", 989.4e12 * 26 / 132),
        ("NVIDIA H100 80GB HBM3 MIG 7g.80gb", 989.4e12),
        ("NVIDIA A30 MIG 2g.12gb", 165e12 / 2),
    ],
)
def test_known_names(name, expected):
    assert peak_flops(name) == pytest.approx(expected)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA RTX A1000",
        "NVIDIA H100-80C",
        "GRID A100D-80C",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA H200 MIG x",
        "",
    ],
)
def test_unknown_names(name):
    assert peak_flops(name) is None


@pytest.mark.parametrize(
    ("name", "fp8", "fp4"),
    [
        ("NVIDIA B200", 4500, 9000),
        ("NVIDIA GB300", 5000, 15000),
        ("NVIDIA GeForce RTX 5090", 419, 1676),
        ("NVIDIA GeForce RTX 5050", 105.27 / 2, 421.07 / 2),  # quoted with sparsity
        ("AMD Instinct MI350X", 256 * 2.2 * 8.192, 256 * 2.2 * 16.384),
    ],
)
def test_each_width_has_its_own_peak(name, fp8, fp4):
    peak = rated_peak(name)
    tflops = [peak.flops * peak.speedup(bits) / 1e12 for bits in (8, 4)]
    assert tflops == pytest.approx([fp8, fp4], rel=2e-3)


def test_a_given_peak_doubles_with_each_halving_below_16_bits():
    assert [Peak(1e12).speedup(bits) for bits in (64, 32, 16, 8, 4)] == [1, 1, 1, 2, 4]


def test_every_name_has_a_source_and_all_but_six_a_figure():
    rows = list(
        csv.DictReader(files("lightning_throughput.hardware").joinpath("gpu_peaks.csv").read_text().splitlines())
    )
    assert all(row["basis"] for row in rows)
    assert sum(peak_flops(row["nvml_name"]) is None for row in rows) == 6
