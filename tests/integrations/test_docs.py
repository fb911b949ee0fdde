"""The examples of the page on other loops count what they train on."""

import re

from torch.utils.data import DataLoader

from tests.helpers import ROOT
from tests.integrations.loops import LENGTHS, rows
from tests.models import llama


def test_the_examples_count_every_token():
    dataset = rows()
    names = {"llm": llama(), "dataset": dataset, "loader": DataLoader(dataset, 2)}
    plain, fabric, checkpoint, trainer = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/other-loops.md").read_text(), re.DOTALL
    )
    for block, name, epochs in ((plain, "monitor", 2), (fabric, "monitor", 1), (checkpoint, "resumed", 1)):
        exec(block, names)
        assert names[name].state_dict()["seen"]["tokens"] == epochs * sum(LENGTHS)
    exec(trainer, names)
    assert names["callback"].summary.totals["tokens"] == 3 * sum(LENGTHS)
