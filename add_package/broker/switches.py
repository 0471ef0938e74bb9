"""Reads the environment variables that turn a use of the network off."""

import os

from add_package.errors import BadOption


def is_on(variable: str) -> bool:
    """Returns False if the variable says "off". Any word but that and "on" is an error."""
    text = os.environ.get(variable) or "on"
    if text.lower() not in ("on", "off"):
        raise BadOption(f"{variable} is {text!r}. Set it to on or off.")
    return text.lower() == "on"
