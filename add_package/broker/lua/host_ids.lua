return alive(hosts_key())
