"""Starts and finds clusters, and provides the `Cluster` that a program holds.

client         `Cluster`
connect        `local`, `connect`, and the cluster for calls that name none
local_daemon   the supervisor process behind `local`
local_registry the files through which a dashboard finds such clusters
host_list      parses the hosts that the user types
state          cluster.json, which `up` leaves on the center
json_lines     messages between our own processes
ports          the center's ports
commands/      what `up`, `down`, `status`, `doctor`, `invite` and `join` do
pairing/       the short code, and the exchange that turns it into the cluster's URL
center/        the center's supervisor: Redis, tunnels, and its own workers
ssh/           logging in to a host
remote/        what runs on a host during `up`, and how it gets there
"""
