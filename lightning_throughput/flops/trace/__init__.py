"""Prices the operators of an observed step, and notices work that it cannot see."""
