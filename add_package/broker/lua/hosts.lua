-- Returns the signed descriptions of the live hosts.
return live_descriptions(hosts_key(), host_roster_key())
