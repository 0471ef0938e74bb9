"""Loads the Lua scripts, each behind the key names, the times and the helpers they share."""

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from add_package.broker.keys import EXPIRY_MS, KEYS, LEASE_MS, WATCH_MS


class Script(NamedTuple):
    """A script's whole text, and the SHA-1 by which Redis knows it."""

    source: str
    sha: str


def _key_function(name: str, template: str) -> str:
    """Returns the Lua function that builds one of the `KEYS`, such as `inbox_key(master)`."""
    owners = ", ".join(re.findall(r"{(\w+)}", template))
    text = re.sub(r"{(\w+)}", r"' .. \1 .. '", template)
    return f"local function {name}_key({owners}) return ARGV[1] .. '{text}' end"


@cache
def scripts() -> dict[str, Script]:
    """Returns the scripts by name. The first argument of each is the cluster's key prefix."""
    folder = files(__package__) / "lua"
    bodies = {file.name.removesuffix(".lua"): file.read_text("utf-8") for file in folder.iterdir()}
    prelude = [
        f"local LEASE_MS, EXPIRY_MS, WATCH_MS = {LEASE_MS}, {EXPIRY_MS}, {WATCH_MS}",
        *(_key_function(name, template) for name, template in KEYS.items()),
        bodies.pop("common"),
    ]
    sources = {name: "\n".join([*prelude, body]) for name, body in bodies.items()}
    return {
        name: Script(source, hashlib.sha1(source.encode()).hexdigest())
        for name, source in sources.items()
    }
