"""One invocation's plans: their order, the reads that they share, and their commits."""
