"""One step timed operator by operator, which opens up forward and backward."""
