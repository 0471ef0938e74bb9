"""What the user asks of `up` or `doctor`."""

from dataclasses import dataclass

from add_package.cluster.host_list import HostSpec


@dataclass(frozen=True)
class UpOptions:
    hosts: list[HostSpec]
    center_works: bool = True
    # For the center, and for hosts that do not say.
    workers: int | None = None
    # These three also replace what is remembered of a host that is started again.
    link: str | None = None
    key: str | None = None
    python: str | None = None
    # Whether, with no hosts named, those that the cluster has lost are started again.
    revive: bool = True
    install: bool = False
    known_hosts: str | None = None
    accept_new_keys: bool = False
    redis_url: str | None = None
    port: int | None = None
