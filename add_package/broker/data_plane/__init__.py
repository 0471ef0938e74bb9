"""Carries large values straight between a master on the center and its workers, past Redis.

    worker --- Get(job, refs) --> master        worker --- Put(job, size), bytes --> master
           <-- Accepted, bytes --                      <-- Accepted ---------------

Through Redis, the center hashes each byte, copies it six times and encrypts it in records of
16 KiB. Here it encrypts the byte where it lies, and that one pass also authenticates it. Workers
still only connect outward, and whatever fails here goes through Redis.

messages    what a job's record says of the server, and the requests
stream      an encrypted connection
server      the master's end
client      a worker's end
follow_ups  the later phases of a tile, which go straight to the worker that holds it
"""
