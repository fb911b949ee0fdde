"""The `Trainer` of transformers."""
