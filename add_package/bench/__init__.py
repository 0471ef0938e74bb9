"""What `add-package bench`, the demo and the scripts in `benchmarks/` share.

models      the networks that are timed
workloads   a model with an input, its tuned plain baseline, and the check of its result
timing      times several ways of doing the same work, in turns
scaling     measures one workload on a cluster, by split and by the number of workers
results     writes the measured rows as JSON, CSV and a bar chart
"""
