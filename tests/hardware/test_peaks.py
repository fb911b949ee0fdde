import csv
from importlib.resources import files

import pytest

from lightning_throughput import peak_flops


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40S", 362.05e12),
        ("NVIDIA H20", 148e12),
        ("NVIDIA H200", 989.4e12),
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


def test_eighty_names_have_a_figure():
    rows = list(
        csv.DictReader(files("lightning_throughput.hardware").joinpath("gpu_peaks.csv").read_text().splitlines())
    )
    assert (len(rows), sum(peak_flops(row["nvml_name"]) is not None for row in rows)) == (86, 80)
