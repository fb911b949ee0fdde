"""The docs' examples run, and their links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_throughput import RunSummary
from tests.helpers import ROOT, Module, padded
from tests.models import llama, lm_loss

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_blocks(page):
    """A page's blocks run in order, given the model and data that the reader would bring."""
    dataset = [{key: value[0] for key, value in padded([length], 8).items()} for length in (3, 8, 5, 6) * 3]
    names = {"model": Module(llama(), lm_loss), "dataset": dataset, "loader": DataLoader(dataset, 2)}
    names |= {"collate": torch.utils.data.default_collate, "llm": llama()}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    if "trainer" in names:
        assert names["trainer"].callback_metrics["seen/samples"] == 12 * names["trainer"].current_epoch > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_fine_tuning_example():
    command = [sys.executable, ROOT / "docs/examples/fine_tune.py", "run", "--workers=1", "--by-length", "--samples=32"]
    subprocess.run(command, check=True, timeout=250, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert RunSummary.load("lightning_logs/run").totals["samples"] == 32
