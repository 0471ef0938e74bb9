"""Keeps the one name that saved wrappers refer to: `add_package.master.wrapper._load`."""
