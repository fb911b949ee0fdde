"""Predicts the FLOPs of the steps that are not observed, from the inputs that their layers received."""
