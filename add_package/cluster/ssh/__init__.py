"""Logging in with paramiko, as `ssh` would: its configuration, host keys, and credentials."""
