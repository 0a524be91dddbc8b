"""Speed, cost and soak measurements. benchmarks/README.md describes the method."""
