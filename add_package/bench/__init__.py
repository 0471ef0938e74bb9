"""The models and the timing method that the benchmarks and the demo share."""
