"""The center's supervisor, which goes on running when `up` returns.

daemon           the process, and the calls that commands may make to it
control          starts and ends that process, and makes those calls
redis_endpoint   its Redis, the certificate, and the opening to the network
attendance       the hosts that belong to it, also those that have fallen silent
announcer        makes it known on the network, while someone may be looking for it
ssh_keepalive    its SSH connections, which are made again when they drop
"""
