"""Starting a cluster, finding one, and the `Cluster` that a program holds.

open, client, keeper   `local`, `connect`, and the process behind `local`
tasks/                 the Executor's side of a `Cluster`
host_list, state       what the user types, and what `up` leaves behind
revival                restarts a Redis of our own
wishes, founding       `up`: its options, and the center
startup, launch        `up`: all hosts, and one host
teardown, survey, checkup, invitation      `down`, `status`, `doctor` and `invite`
center/                the center's supervisor: Redis, tunnels, its own workers
ssh/                   logging in
remote/                what runs on a host during `up`, and how it gets there
"""
