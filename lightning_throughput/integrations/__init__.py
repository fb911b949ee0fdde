"""The only code that imports a training framework."""
