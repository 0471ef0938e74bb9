"""The first half of `up`: finds the running center, or starts one."""

from collections.abc import Callable, Iterator

from add_package import system
from add_package.broker import server_checks
from add_package.broker.address import Address
from add_package.cluster import state as states
from add_package.cluster.center import control
from add_package.cluster.commands import down
from add_package.cluster.commands.host_launch import is_center
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.state import Damaged, KnownHost, State
from add_package.errors import BadOption


def find_or_found(
    wishes: UpOptions, notes: list[str], on_founded: Callable[[State], object]
) -> tuple[State, bool]:
    """The center's state, and whether it is new. Adds to `notes` what the user should know.

    `on_founded` is called as soon as there is a new center that someone may have to end.
    """
    users_redis = Address.of_server(wishes.redis_url) if wishes.redis_url else None
    state, members = _earlier_state(notes)
    if state and users_redis and state.users_redis != str(users_redis):
        raise BadOption("A cluster is running on another Redis. Run `add-package down` first.")
    if users_redis:
        notes += server_checks.concerns(users_redis)
    if state:
        return state, False
    public = wishes.link != "tunnel" and not all(map(is_center, wishes.hosts))
    state, detached = control.found_center(wishes.redis_url, wishes.port, public)
    state.members = members
    state.users_redis = str(users_redis) if users_redis else None
    on_founded(state)
    notes += _notes_on_new_center(state, wishes, detached)
    return state, True


def _earlier_state(notes: list[str]) -> tuple[State | None, dict[str, KnownHost]]:
    """The running cluster; or else the hosts of one that was killed, where workers may linger."""
    try:
        state = states.load()
    except Damaged:
        if control.processes():
            raise
        notes.append(f"The state in {states.path()} was damaged. This is a new cluster.")
        return None, {}
    if state and state.is_running:
        return state, {}
    if state:
        notes.append("The last cluster left stale state. This is a new one, with the same hosts.")
    down.end_center()
    return None, state.members if state else {}


def _notes_on_new_center(state: State, wishes: UpOptions, detached: bool) -> Iterator[str]:
    if not detached:
        yield "Windows will end the cluster when this window or session closes. Leave it open."
    if wishes.redis_url:
        return
    if (
        server_checks.answers_on_loopback(server_checks.USUAL_PORT)
        and wishes.port != server_checks.USUAL_PORT
    ):
        yield (
            f"A Redis server answers on port {server_checks.USUAL_PORT}, and is unused: the "
            "cluster has its own. To use it: "
            f"--redis-url redis://localhost:{server_checks.USUAL_PORT}"
        )
    if (
        wishes.link in (None, "auto")
        and not state.address.tls
        and not all(map(is_center, wishes.hosts))
    ):
        yield (
            "This Redis has no TLS, so hosts use the slower SSH tunnel. For a direct link, install "
            f"one that has ({system.redis_install_line()}), or use --link direct."
        )
