"""PyTorch Lightning. Start at `callback.py`."""
