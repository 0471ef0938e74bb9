"""The only code that knows Redis. It moves signed records and blobs, and never imports torch.

    master                          Redis                          worker
    MasterQueue --- records ------> queue, pinned ---- claim ----> WorkerQueue
      BlobStore --- chunks -------> blobs ------------ fetch ---->
      Inbox <------ results ------- inbox <----------- commit ----
                                    roster <---------- heartbeat - its supervisor

The master keeps each job until it has the result, so Redis may lose anything at any time.
While a dashboard is `watching`, each master also sends it a `report`.
`keys.py` describes every key; `lua/` holds every change that must be atomic.
"""
