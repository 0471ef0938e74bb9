"""The sentence that says what limits the run."""

import math

import pytest

from add_package.broker.telemetry import TICKS
from add_package.dashboard.bottleneck import describe_bottleneck


def steady(name, computing=0, transferring=0, mark=".", state="ready"):
    shares = {"computing": [computing] * TICKS, "transferring": [transferring] * TICKS}
    facts = {"name": name, "state": state, "is_remote": name != "center"}
    return {**facts, "marks": mark * TICKS, **shares}


def jobs(waiting, running=0):
    return [{"program": "train.py", "waiting": waiting, "running": running}]


LOST = steady("b", state="lost") | {"marks": "hx"}
AFTER_A_LULL = steady("a") | {"computing": [90] * (TICKS - 50) + [0] * 42 + [90] * 8}


@pytest.mark.parametrize(
    ("workers", "queue", "start"),
    [
        ([steady("a", state="lost")], jobs(5), "No worker is ready"),
        ([steady("a")], [], "Nothing is running"),
        ([steady("a", 90)], [], "Nothing is running"),
        ([steady("a")], jobs(0), "train.py is connected and sends no jobs"),
        ([steady("a")], jobs(5), "Jobs are under way"),
        ([steady("a", 90, 5), steady("b", 80), steady("c", state="lost")], jobs(5), "Computing"),
        ([AFTER_A_LULL], jobs(5), "Computing limits the run: the workers compute 90%"),
        ([steady("a", mark="h"), steady("b", mark=" ")], jobs(5), "The workers are on jobs that"),
        ([steady("a", 20, 70), steady("b", 20, 60)], jobs(5), "The link limits"),
        ([steady("center", 100), steady("a", 30, 70), steady("b", 30, 70)], jobs(5), "The link l"),
        ([steady("center", 20, 70)], jobs(5), "Handing jobs over limits"),
        ([steady("a", 20, 5), steady("b", 20, 5)], jobs(0), "The master limits"),
        ([steady("a", 20), LOST], jobs(5), "Lost just now: b. The other workers waited"),
        ([steady("a", 95), LOST], jobs(5), "Lost just now: b. Computing limits"),
        ([steady("a", 20), steady("b", 95)], jobs(0, 1), "b limits"),
        ([steady("a", 20), steady("b", 15, 80)], jobs(0, 1), "The link to b limits"),
        ([steady("a", 20), steady("b", 95)], jobs(5, 1), "Mostly b is used"),
        ([steady("center", 95), steady("a")], jobs(0, 1), "Only center is used"),
        ([steady("a", mark="h"), steady("b")], jobs(0, 1), "There are fewer jobs than workers"),
    ],
)
def test_the_verdict_names_what_takes_the_time(workers, queue, start):
    assert describe_bottleneck(workers, queue, math.inf).startswith(start)


def test_the_verdict_leaves_probes_out():
    probed = steady("a") | {"computing": [10] * (TICKS - 4) + [0] * 4}
    assert "being measured" in describe_bottleneck([probed], jobs(0), 1)
    probed["computing"][-4:] = [90] * 4
    assert "compute 90%" in describe_bottleneck([probed], jobs(0), 1)
