return describe_alive(workers_key(), roster_key())
