"""Warnings that would otherwise be repeated in every epoch."""

import logging
import re
from collections.abc import Sequence

from add_package.broker.lanes import PYTHON

log = logging.getLogger(__name__)

# One warning names at most this many objects, so that it stays a few lines long.
_NAMED_OBJECTS = 8


class WarningLog:
    """Logs one warning for each topic."""

    def __init__(self, call: str) -> None:
        """`call` is the name of the public function, with which each warning begins."""
        self.call, self._topics = call, set[str]()

    def warn(self, text: str) -> None:
        log.warning("%s: %s", self.call, text)

    def warn_once(self, topic: str, text: str) -> None:
        """Logs `text`, unless there has been a warning on this topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.warn(text)

    def warn_of_plain_loop(self, reason: str) -> None:
        """Says why the workers are not used. Reasons that differ only in figures count as one."""
        text = f"This is the plain loop, on this computer, because {reason.rstrip('.')}."
        self.warn_once(re.sub("[-+0-9.e]+", "", reason)[:60], text)

    def warn_of_leaving_out(self, name: str, why: str) -> None:
        """Says why a worker or a host is not used. Faults that differ in numbers count as one."""
        topic = "files" if "lacks a file" in why else re.sub("[0-9]+", "", why)
        self.warn_once(f"{name} {topic}", f"{name} is left out: {why}")

    def warn_of_other_python(self, host: str, python: str) -> None:
        self.warn_of_leaving_out(
            host,
            f"it has Python {python}, and code from your script travels as the bytecode of "
            f"{PYTHON}. Use one version everywhere.",
        )

    def warn_of_incidents(self, worker: str, incidents: list[str]) -> None:
        """Warns of the loader processes that a worker has had to replace."""
        advice = "A new process loads its batches again. `add-package logs` has what it printed."
        for incident in incidents:
            self.warn(f"on {worker}, {incident}. {advice}")

    def warn_of_side_effects(self, objects: list[str]) -> None:
        """Warns once of each object that training changes on the replicas alone."""
        topics = {f"side effect {text.partition(' (')[0]}": text for text in objects}
        new = [text for topic, text in topics.items() if topic not in self._topics]
        self._topics.update(topics)
        if new:
            self.warn(
                f"training changes {listed(new)} on the workers, and that does not come back. "
                f"Here it sees only a part of the samples. For metrics, use what {self.call} "
                "returns, or evaluate the model after the call. Of buffers, an average comes back, "
                "and so does an integer count of samples or batches."
            )


def as_reason(error: Exception) -> str:
    """Returns an error's message in the form that follows "because"."""
    text = str(error)
    return text[:1].lower() + text[1:]


def listed(names: Sequence[str], count: int | None = None) -> str:
    """Returns the first few of `count` names, and how many more there are."""
    more = (count or len(names)) - len(shown := names[:_NAMED_OBJECTS])
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)
