"""Files and caches for large values, and a map of every way that one travels or is kept.

A value becomes a `Blob`, which messages name by its `Ref` (`wire/blob.py`). It travels by one of:

    Way          For                                          Code
    in a record  inputs and results up to 16 KiB              broker/messages.py
    directly     all larger values, to and from other hosts   broker/data_plane/
    in Redis     failing that: inputs, weights, stored values broker/blob_store.py
    on request   what Redis lacks or has no room for          broker/blob_store.py
    in parts     failing that: results, through the inbox     broker/inbox.py
    in a file    256 KiB or more, within one host             host_cache.py
    in a stream  borders, from worker to worker               broker/border_queue.py
    as an answer shared files, and tables for `predict`       data/folders/server.py

Results and a task's arguments have one reader, and get a file each (`HostCache.save`). So does a
loader process's batch. Blocks of a data set ride inside a round's input. A host then keeps:

    Cache        Holds                           Until                  Code
    memory       weights, tiles' state           no master wants it     memory_cache.py
    host         weights, stored values          no master wants it     host_cache.py
    disk         data sets, frozen weights       it is old or in the    disk_cache.py
                                                 way, over many runs
    folder       mirrors of shared folders       the same               folder_cache.py

A band's pieces and its log of borders are no cache: they go with the band (`execution/exchange/`).

files           reading and writing the files of these caches
lasting_caches  the size and the emptying of the last two
fetch_lock      the lock that lets only one worker of a host fetch a blob
"""
