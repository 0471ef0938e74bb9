"""Makes `train_epoch` use the workers, and shows what they did. See the fixture `spread`."""

import contextlib
import logging
import math

from add_package.training import train_epoch
from add_package.training.coordinator.metrics import round_log
from add_package.training.coordinator.training_policy import TrainingPolicy


class EagerPolicy(TrainingPolicy):
    """Uses every worker, however small the work, and waits for one that is slow to start."""

    shortest_epoch_seconds = timing_seconds = min_speedup = 0
    grace_seconds = math.inf

    def can_keep_up(self, worker, workers, load, batch):
        return True

    def may_train(self, replica, group):
        are_there = all(other.blocks is not None for other in group)
        return are_there and super().may_train(replica, group)


@contextlib.contextmanager
def on_each_round(listener):
    """Calls `listener(worker, batches, loss)` on the master's thread, for each merged round."""
    handler, level = logging.Handler(), round_log.level
    handler.emit = lambda record: listener(*record.args)
    round_log.setLevel(logging.DEBUG)
    round_log.addHandler(handler)
    try:
        yield
    finally:
        round_log.removeHandler(handler)
        round_log.setLevel(level)


def replication_of(model):
    """Returns what `train_epoch` keeps for a model: its replica `group`, and its `planner`."""
    return train_epoch._states[model].replication
