"""The thresholds that decide whether workers compute a `predict`, and how long they are awaited."""

from add_package.replication.policy_holder import PolicyHolder


class PredictPolicy:
    """The policy that ships. A test or a benchmark substitutes its own, with `decided_by`."""

    # A plain pass this short is over before workers could have loaded the model.
    shortest_pass_seconds = 1.0
    # One worker on the master's own computer would only do what the master can.
    fewest_local_workers = 2
    # Workers whose passes take more than this share of the plain loop's time are not worth using.
    max_time_share = 1.0
    # Whether the master computes batches for as long as no worker on its own host is ready.
    master_computes = True
    # A job is late this long after twice its expected time. Its batches then go to others as well.
    grace_seconds = 2.0


_holder = PolicyHolder(PredictPolicy())
current_policy, decided_by = _holder.current, _holder.substituted
