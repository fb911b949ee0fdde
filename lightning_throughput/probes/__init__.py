"""Notes what the layers of a model receive, at every step. Both the counts and the FLOPs follow from that."""
