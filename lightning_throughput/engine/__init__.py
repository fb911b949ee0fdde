"""The measuring itself, for any training framework. Start at `monitor.py`."""
