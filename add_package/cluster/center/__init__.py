"""The center's supervisor, which stays behind when `up` returns.

daemon    the process, and what commands may ask of it
control   a command's end of that conversation
hub       Redis, its certificate, and its opening to the network
holding   SSH connections that must stay open
"""
