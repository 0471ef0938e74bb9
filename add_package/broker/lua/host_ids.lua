-- Returns the ids of the live hosts.
return live_ids(hosts_key())
