"""The account of a run: its data, findings, text and picture."""
