"""From a batch, and what the model received of it, to samples, tokens and frames. Start at `counter.py`."""
