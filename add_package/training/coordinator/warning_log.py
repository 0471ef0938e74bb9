"""Warnings that would otherwise be repeated in every epoch."""

import logging

log = logging.getLogger(__name__)

# One warning names at most this many objects, so that it stays a few lines long.
_NAMED_OBJECTS = 8


class WarningLog:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn_once(self, topic: str, text: str) -> None:
        """Logs `text`, unless there has been a warning on this topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            log.warning("train_epoch: %s", text)

    def warn_of_plain_loop(self, reason: str) -> None:
        """Says why the workers are not used."""
        self.warn_once("plain", f"This is the plain loop, on this computer, because {reason}.")

    def warn_of_side_effects(self, objects: list[str]) -> None:
        """Warns once of each object that training changes on the replicas alone."""
        topics = {f"side effect {text.partition(' (')[0]}": text for text in objects}
        new = [text for topic, text in topics.items() if topic not in self._topics]
        self._topics.update(topics)
        if new:
            more = f" and {len(new) - _NAMED_OBJECTS} more" * (len(new) > _NAMED_OBJECTS)
            log.warning(
                "train_epoch: training changes %s on the workers, and that does not come back. "
                "Here it sees only a part of the samples. For metrics, use the mean loss that "
                "train_epoch returns, or evaluate the model after the call. Of buffers, an "
                "average comes back, and so does an integer count of samples or batches.",
                ", ".join(new[:_NAMED_OBJECTS]) + more,
            )
