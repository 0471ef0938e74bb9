-- Returns the signed descriptions of the live workers.
return live_descriptions(workers_key(), roster_key())
