"""The device: its name, its peak FLOP/s and its own readings."""
