"""Logs in to hosts with paramiko, as `ssh` would.

ssh_config    reads a host's settings from ~/.ssh/config
login         turns a host and those settings into a `Login`
connection    connects with a `Login`, and explains failures
host_keys     checks the host's key against known_hosts
credentials   authenticates with keys or a password
prompts       questions and progress for the user
tunnel        a port on the host that leads to Redis
"""
