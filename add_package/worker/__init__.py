"""A host's workers: one supervisor, which never imports torch, and one process per device.

supervisor   starts, watches and restarts the processes, and sends their heartbeats
process      a worker's entry point
loop         fetches, computes and sends, all at the same time
pace         how much to fetch ahead, and from which master
tiles        what a tile job does
tasks        what a task job does
"""
