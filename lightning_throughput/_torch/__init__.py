"""The only code that uses torch's private names. They are looked up on use, so a missing one costs only the FLOPs."""
