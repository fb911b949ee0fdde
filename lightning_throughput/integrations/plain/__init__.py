"""Loops that the user writes, with Fabric or with torch alone."""
