"""The other systems that the benchmarks time, each used as its own manual shows."""
