"""Decides how a recorded graph is cut into tiles, and who computes each.

options            checks the arguments of `distribute`
planner            caches the plan for each graph, and plans again when the conditions change
search             finds the fastest plan among a few splits and sets of workers
similar            shortens the search for a graph of new sizes
forecast           assigns a segment's tiles to workers, and predicts their seconds
exchange_forecast  predicts the seconds of tiles that exchange borders, and prices an exchange
plan               the result, and the calibration that corrects its forecasts from real timings
track_record       gives up a plan that real calls show to be slower than staying
link_compression   decides how far tensors are compressed
profiler           measures the speed of workers and links
master_speed       measures the speed of the master itself
"""
