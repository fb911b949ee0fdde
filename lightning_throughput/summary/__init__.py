"""Only for pickles from release 0.1."""
