"""A host's workers: one supervisor, which never imports torch, and one process per device.

The supervisor:
agent              makes the host a member of a cluster
center_tracker     finds the center again after a change of address
supervisor         starts, watches and restarts the workers, and sends their heartbeats
supervisor_loop    the main loop of every supervisor
process_handle     one worker process, as its supervisor sees it
device_assignment  how many workers there are, and the device of each
cache_keeper       measures and empties a host's lasting caches
host_load          the load of its CPU, memory and GPUs
gpu_advice         warnings about GPUs that are not used

A worker, which starts in `add_package/worker_main.py`:
job_loop           fetches, computes and sends, all at the same time
claim_inputs       the blobs of a claimed job
result_sender      uploads and commits outcomes
handler            what the loop expects of the code that runs each kind of job
prefetch           how many jobs to claim ahead, and from which master
devices/           the device, and the copies to and from it
memory_share       how much of the device's memory it may use
status_page        the shared memory in which it tells its supervisor what it does
stdio              its standard output and error

Probes, which time a worker and its link:
probe              the master's side
probe_handler      the worker's side
"""
