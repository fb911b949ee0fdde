"""What the two checks in real libraries share."""

import logging
import sys
import warnings

import torch


def print_table(columns, cases, row):
    """Runs the cases that the command line names, or all. `row(name)` gives one case's cells."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # torch's counter has no formula for its LSTM
    print("| " + " | ".join(columns) + " |")
    print("|---" * len(columns) + "|")
    for name in cases:
        if any(word.lower() in name.lower() for word in sys.argv[1:] or [""]):
            print("| " + " | ".join(row(name)) + " |", flush=True)
