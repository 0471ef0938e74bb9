"""The job queue, and the only code that knows Redis. It never imports torch.

    master                          Redis                          worker
    MasterQueue --- records ------> lanes, pinned ---- claim ----> WorkerQueue
      BlobStore --- chunks -------> blobs ------------ fetch ---->
      Inbox <------ results ------- inbox <----------- commit ----
                                    roster <---------- heartbeat - its supervisor

The master keeps each job until it has the result, so Redis may lose anything at any time.

What travels:
messages       the typed messages between a master and a worker, and each job's policy
submission     a job as its master keeps it, and the alignment of workers' clocks
transport      the interface that carries jobs, through Redis or another Executor
lanes          which workers may take a job
data_plane/    both ends of the connections that carry large values past Redis

The master's end:
master_queue   `MasterQueue` and its thread
backlog        the jobs that wait for room in Redis
open_jobs      the jobs that are in Redis or on workers, and their retries
blob_store     the large values that are in Redis, within a budget
outbox         batches the writes to Redis
inbox          reads and checks what workers send
audit          finds the jobs that Redis has lost
availability   finds the jobs that no worker can take
outage         how long to wait for Redis or for workers

The hosts' end:
worker_queue   `WorkerQueue`: claims, fetches and commits
border_queue   carries the borders of tiles from worker to worker
roster         the list of live workers
hosts          the list of live hosts, their logs, and requests to stop

For the dashboard:
telemetry      what a master's heartbeat carries: its status, and what each worker did when
master_status  the totals of its runs and jobs, and its last errors
rate           how quickly jobs, or a run's items, end
tile_map       which worker did which tile
watcher        reads all that, and the state of the cluster

Redis itself:
keys           every key, and how long each lasts
lua/           every change that must be atomic
lua_scripts    loads those scripts
address        a cluster's address, secrets and URL
connection     one connection, with TLS and clear errors
server         finds and runs a Redis server
server_checks  checks a server that the user runs
switches       the environment variables that turn a use of the network off
tls_proxy      adds TLS to a server that lacks it
discovery      announces the center by mDNS, and finds it
route          where a center that has moved is now, and the socket that notices a move
"""
