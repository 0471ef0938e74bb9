"""The error messages of `join`. Each has the cause, and then the next step."""

import errno

from add_package import __version__, system
from add_package.broker.discovery import DiscoveryUnavailable
from add_package.broker.keys import PROTOCOL
from add_package.cluster.commands.center_search import Answer
from add_package.cluster.pairing.messages import OtherVersion, Refusal, Status
from add_package.cluster.pairing.server import TRIES
from add_package.cluster.ports import REDIS_PORTS

_NEW_CODE = "Run `add-package invite` on the center for a new code."
_GIVE_ADDRESS = "add --address with the address that `add-package invite` shows on the center"
_OTHER_NETWORK = "use a phone's hotspot, your own router or a cable"
_SAME_VERSION = (
    "Copy the center's version of the project to this computer, or paste the long line that "
    "`add-package invite --line` prints, which fetches it."
)
_OPEN_FIREWALL = (
    f"On the center, allow Python and Redis in the firewall, or open TCP ports {REDIS_PORTS[0]} to "
    f"{REDIS_PORTS[-1]} (setup-center.ps1 or setup-center.sh does; see `up --write-scripts`). On "
    "Windows, `add-package invite` names any rule that blocks them."
)


def refused(center: str, refusal: Refusal) -> str:
    """Returns the message for a code that a center has turned down."""
    if refusal.state == "expired":
        return f"The code has expired. {_NEW_CODE}"
    if refusal.state != "open":
        return (
            f"The code has ended, because {center} was given {TRIES} wrong ones. {_NEW_CODE} "
            "`add-package logs` there shows where they came from."
        )
    if not refusal.tries_left:
        return f"The code is wrong, and that was the last try that {center} allows. {_NEW_CODE}"
    return (
        f"The code is wrong. Compare it with the one on {center}, and try again. "
        f"Tries left: {refusal.tries_left}."
    )


def other_protocol(status: Status) -> str:
    return (
        f"The center, {status.name}, runs another version of add_package: {status.release} with "
        f"protocol {status.protocol}, and this is {__version__} with protocol {PROTOCOL}. "
        f"{_SAME_VERSION}"
    )


def broken_exchange(center: Answer, status: Status, error: Exception) -> str:
    return (
        f"Pairing with {status.name} at {center.host} broke off ({error}). Try again. If that is "
        f"not your center, {_GIVE_ADDRESS}."
    )


def cannot_search(error: DiscoveryUnavailable) -> str:
    return (
        f"The center cannot be looked for, because {error}. Connect this computer to the center's "
        f"network, or {_GIVE_ADDRESS}."
    )


def not_found(answers: list[Answer], host: str | None) -> str:
    """Returns the message for a search in which no center knew the code.

    `host` is the address that the user gave, or None if the network was searched.
    """
    if not answers:
        return _with_local_network_advice(
            "No center announces a code on this network.\n"
            f"If the network or a firewall blocks multicast, {_GIVE_ADDRESS}.\n"
            f"If it keeps its clients apart, as campus and guest Wi-Fi do, {_OTHER_NETWORK}.\n"
            f"A center also falls silent once its code has expired or ended. {_NEW_CODE}"
        )
    reached = [answer for answer in answers if isinstance(answer.outcome, Status)]
    lines = [
        f"The center at {answer.host} runs another version of add_package ({answer.outcome}). "
        f"{_SAME_VERSION}"
        for answer in answers
        if isinstance(answer.outcome, OtherVersion)
    ][:1]
    if reached:
        lines.append(_unknown_code(reached, host))
    # One center may have several addresses, and those that lead nowhere are then no problem.
    answering = {answer.cluster for answer in answers if not isinstance(answer.outcome, OSError)}
    if silent := [answer for answer in answers if answer.cluster not in answering]:
        lines.append(_unreachable(silent, is_announced=host is None))
    return "\n".join(lines) or _not_listening(answers[0].host)


def _unknown_code(reached: list[Answer], host: str | None) -> str:
    statuses = [answer.outcome for answer in reached if isinstance(answer.outcome, Status)]
    names = ", ".join(sorted({status.name for status in statuses}))
    if host is not None and all(status.state == "none" for status in statuses):
        return f"The code is wrong or old: {names} has none open. {_NEW_CODE}"
    advice = "" if host else f" If your center is not among them, {_GIVE_ADDRESS}."
    return (
        f"The code is wrong: none of the centers that answered ({names}) has one that begins like "
        f"it. Compare it with the one on the center.{advice}"
    )


def _unreachable(answers: list[Answer], *, is_announced: bool) -> str:
    """Tells a firewall from a network that keeps its clients apart, by whether ARP gets through."""
    refusing = [a.host for a in answers if isinstance(a.outcome, ConnectionError)]
    if refusing and not is_announced:
        return _not_listening(refusing[0])
    hosts = list(dict.fromkeys(answer.host for answer in answers))
    # A virtual adapter of the center may have the same address as one of this computer's.
    hosts = [host for host in hosts if not system.is_this_computer(host)] or hosts
    if present := next((h for h in hosts if h in refusing or system.is_neighbour(h)), None):
        # Windows drops a connection to a closed port as silently as one that it blocks.
        ended = "" if is_announced else ", or its cluster has ended"
        return _with_local_network_advice(
            f"The center at {present} is on this network, but a firewall blocks it{ended}. "
            f"{_OPEN_FIREWALL}\nIf that does not help, {_OTHER_NETWORK}."
        )
    named = ", ".join(dict.fromkeys(host.partition("%")[0] for host in hosts))
    if all(getattr(answer.outcome, "errno", 0) == errno.ENETUNREACH for answer in answers):
        return f"This computer has no route to {named}. Connect it to the center's network."
    return _with_local_network_advice(
        f"Nothing answers at {named}. If the center is awake and has that address, this network "
        f"keeps its clients apart, as campus and guest Wi-Fi do: {_OTHER_NETWORK}."
    )


def _not_listening(host: str) -> str:
    return (
        f"No center is inviting at {host}. Run `add-package invite` there, and check the address "
        f"that it shows. If that is right, a firewall refuses the connection. {_OPEN_FIREWALL}"
    )


def _with_local_network_advice(message: str) -> str:
    return f"{message}\n{system.local_network_advice()}".rstrip()
