"""The summary of a run: its data, findings, file, text and picture."""
