"""The docs' examples run, and their links lead somewhere."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_throughput import RunSummary
from tests.helpers import ROOT, Module, padded
from tests.integrations.loops import LENGTHS, rows
from tests.models import llama, lm_loss
from tests.processes import run_module

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_LOOPS = ROOT / "docs/other-loops.md"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page) and page != OTHER_LOOPS], ids=lambda page: page.name
)
def test_python_blocks(page):
    """A page's blocks run in order, given the model and data that the reader would bring."""
    dataset = [{key: value[0] for key, value in padded([length], 8).items()} for length in (3, 8, 5, 6) * 3]
    names = {"model": Module(llama(), lm_loss), "dataset": dataset, "loader": DataLoader(dataset, 2)}
    names |= {"collate": torch.utils.data.default_collate}
    for block in python_blocks(page):
        exec(block, names)
    if "trainer" in names:
        assert names["trainer"].callback_metrics["seen/samples"] == 12 * names["trainer"].current_epoch > 0


def test_the_examples_of_other_loops_count_every_token():
    dataset = rows()
    names = {"llm": llama(), "dataset": dataset, "loader": DataLoader(dataset, 2)}
    plain, fabric, checkpoint, trainer = python_blocks(OTHER_LOOPS)
    for block, name, epochs in ((plain, "monitor", 2), (fabric, "monitor", 1), (checkpoint, "resumed", 1)):
        exec(block, names)
        assert names[name].state_dict()["seen"]["tokens"] == epochs * sum(LENGTHS)
    exec(trainer, names)
    assert names["callback"].summary.totals["tokens"] == 3 * sum(LENGTHS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_fine_tuning_example():
    run_module("docs.examples.fine_tune", ["run", "--workers=1", "--by-length", "--samples=32"], [{}])
    assert RunSummary.load("lightning_logs/run").totals["samples"] == 32
