return describe_alive(hosts_key(), host_roster_key())
