"""Tells the user which options of `up` or `doctor` have no effect, and why."""

from collections.abc import Iterator

from add_package.broker.roster import Worker
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.host_list import HostSpec
from add_package.cluster.state import KnownHost, State

_ADVICE = "To change that, run `add-package down` first."


def of_running_center(wishes: UpOptions, state: State, has_workers: bool) -> Iterator[str]:
    if wishes.port and not state.users_redis and wishes.port != state.address.port:
        yield f"--port is not used: the cluster runs on port {state.address.port}. {_ADVICE}"
    if has_workers and not wishes.center_works:
        yield f"--no-center-worker is not used: the center's workers are running. {_ADVICE}"


def of_running_host(
    name: str, spec: HostSpec, workers: list[Worker], member: KnownHost | None, link: str | None
) -> Iterator[str]:
    """`member` is how the host was started, if that was over SSH."""
    unused = []
    if spec.workers and spec.workers != len(workers):
        unused.append(f"workers={spec.workers}")
    has = {device for w in workers for device in (w.device, w.device.partition(":")[0])}
    if not has.issuperset(spec.device_list):
        unused.append(f"devices={spec.devices}")
    if member and spec.python and spec.python != member.spec.python:
        unused.append(f"python={spec.python}")
    if member and link and link != member.link:
        unused.append(f"--link {link}")
    if unused:
        yield f"{name} is already running, and does not use {', '.join(unused)}. {_ADVICE}"


def of_center(wishes: UpOptions, center: HostSpec, has_ssh_hosts: bool) -> Iterator[str]:
    """`center` is its own line of the host list. Its workers are started without SSH."""
    if center.python and not (has_ssh_hosts and center.python == wishes.python):
        yield f"{center.python} is not used: the center's workers run in this command's Python."
    if wishes.install and not has_ssh_hosts:
        yield "--install is not used: it is for hosts that are reached over SSH, and none is named."
