"""Makes training and `predict` use the workers. See the fixtures `spread` and `predicting`."""

import contextlib
import logging
import math

from add_package.prediction.predict_policy import PredictPolicy
from add_package.training import epoch
from add_package.training.coordinator.metrics import round_log
from add_package.training.coordinator.training_policy import AlwaysSpread


class EagerPolicy(AlwaysSpread):
    """Uses every worker, however small the work, and waits for one that is slow to start."""

    timing_seconds, grace_seconds = 0, math.inf

    def can_keep_up(self, worker, workers, load, batch):
        return True

    def may_train(self, replica, group):
        are_there = all(other.blocks is not None and other.has_first_files for other in group)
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
    return epoch._states[model].replication


class EagerPredicting(PredictPolicy):
    """Leaves every batch but the first to the workers, however small the work."""

    shortest_pass_seconds, master_computes = 0, False
    max_time_share = grace_seconds = math.inf
