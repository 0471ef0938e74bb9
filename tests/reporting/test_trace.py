"""What `last_run` shows: its trace, its text, and its form in a notebook."""

import json
import os
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest
from IPython.core.formatters import DisplayFormatter

import add_package as ap
from add_package.broker.messages import Times
from add_package.broker.roster import Worker
from add_package.broker.submission import Reply, Submission
from add_package.reporting.last_run import LastRun
from add_package.wire.blob import Ref
from add_package.worker.probe import ProbeJob
from support import conv, randn, small_cnn

MARKUP = "<img src=x onerror=alert(1)>"
# Every clock of every process that loads this is wrong, by hours that differ between them.
SKEW = """
import os, time
def skewed(clock):
    return lambda: clock() + 3600 * (1 + os.getpid() % 97)
time.perf_counter, time.time = skewed(time.perf_counter), skewed(time.time)
"""


def saved(run, folder):
    """The trace's slices by process and track, once it is known to be well formed."""
    run.save_trace(folder / "trace.json")
    trace = json.loads((folder / "trace.json").read_text())
    assert trace["version"] == 1
    names, tracks = {}, defaultdict(list)
    for event in trace["traceEvents"]:
        if event["ph"] == "M":
            names[event["pid"], event["tid"]] = event["args"]["name"]
        else:
            assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0
            track = names[event["pid"], 0], names[event["pid"], event["tid"]]
            tracks[track].append({**event, "end": event["ts"] + event["dur"]})
    for events in tracks.values():
        assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
        ends = []
        for event in events:
            ends = [end for end in ends if end > event["ts"]]
            assert all(event["end"] <= end for end in ends), "two slices cross"
            ends.append(event["end"])
    return tracks


def assert_tiles_lie_within_their_steps(tracks):
    steps = {event["name"]: event for event in tracks["master", "thread 1"]}
    parts = [event for events in tracks.values() for event in events if "step" in event["args"]]
    assert parts
    for part in parts:
        step = steps[part["args"]["step"]]
        assert step["ts"] - 1 <= part["ts"] <= part["end"] <= step["end"] + 1


def tiles_by_worker(tracks):
    return Counter(
        process
        for (process, _), events in tracks.items()
        for event in events
        if event["name"] == "compute tile" and "step" in event["args"]
    )


def note_job(run, sent, times, arrived):
    """Adds a job with these times to the run's trace, as the dispatcher would."""
    submission = Submission(ProbeJob(Ref(b"", 0), computes=False))
    submission.sent_at = sent
    run._trace.note(submission, Reply("w", "w", None, None, times, 0, arrived))


def train(cluster, model, **options):
    fast = ap.distribute(model, cluster, **options)
    fast(randn(4, 3, 16, 16)).sum().backward()
    return fast.last_run


def test_a_trace_has_every_job_of_both_passes(cluster, pinned, tmp_path):
    run = train(cluster, small_cnn(norm=True), split="space", tile=8)
    tracks = saved(run, tmp_path)
    assert tiles_by_worker(tracks) == run.jobs_by_worker
    own = [event["name"] for event in tracks["master", "thread 1"]]
    assert [name for name in own if "ward" in name] == [
        "forward",
        "forward by space, stage 1 of 2",
        "forward by space, stage 2 of 2",
        "backward",
        "backward by space, stage 2 of 2",
        "backward by space, stage 1 of 2",
    ]
    for worker in run.jobs_by_worker:
        parts = (tracks[worker, track] for track in ("fetch", "compute", "send"))
        for fetch, compute, send in zip(*parts, strict=True):
            assert fetch["end"] <= compute["ts"] + 1 and compute["end"] <= send["ts"] + 1
    assert_tiles_lie_within_their_steps(tracks)


def test_clocks_that_are_hours_wrong_are_aligned(pinned, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SKEW)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with ap.local(2, device="cpu") as skewed:
        assert skewed.submit(lambda: time.perf_counter()).result() > time.perf_counter() + 3000
        run = train(skewed, small_cnn(), split="batch", tile=1)
    tracks = saved(run, tmp_path)
    assert tiles_by_worker(tracks) == run.jobs_by_worker
    assert_tiles_lie_within_their_steps(tracks)


def test_a_clock_that_drifts_leaves_each_job_between_its_sending_and_its_result(tmp_path):
    run = LastRun()
    with run._timing():
        origin = run._trace.spans[0].start
    for second in range(0, 1000, 100):
        times = Times(*(-5000 + second * 1.01 + part / 10 for part in range(1, 7)))
        note_job(run, origin + second, times, origin + second + 1)
    computed = saved(run, tmp_path)["w", "compute"]
    assert [(e["ts"] // 10**6, e["end"] // 10**6) for e in computed] == [
        (second, second) for second in range(0, 1000, 100)
    ]


def test_workers_tell_their_claims_and_commits(cluster):
    run = train(cluster, small_cnn(), split="space", tile=4)
    times = [trip.times for trips in run._trace._trips.values() for trip in trips]
    assert any(t.claiming for t in times) and any(t.last_commit for t in times)


def test_claims_and_commits_are_fetching_and_sending_while_the_job_is_out():
    run = LastRun()
    note_job(run, 0, Times(2, 2, 2, 3, 3, 3, claiming=-1), 5)
    note_job(run, 10, Times(12, 12, 12, 13, 13, 13, claiming=11, last_commit=(3, 4)), 15)
    transfers = [(part.start, part.end) for part in run._trace.slices() if part.track != "compute"]
    assert transfers == [(0, 2), (3, 4), (11, 12), (13, 13)]


def test_a_tiles_slices_have_the_released_fields(cluster, pinned, tmp_path):
    tracks = saved(train(cluster, conv(), split="batch", tile=1), tmp_path)
    events = [e for events in tracks.values() for e in events if e["name"].endswith(" tile")]
    assert {(e["name"], e["cat"], *e["args"]) for e in events} == {
        ("fetch tile", "fetch", "tile", "step", "bytes"),
        ("compute tile", "compute", "tile", "step"),
        ("send tile", "send", "tile", "step", "bytes"),
    }
    assert len({str(event["args"]["tile"]) for event in events}) == 4


def test_what_precedes_planning_has_a_slice(cluster, tmp_path):
    run = train(cluster, conv(), split="batch", tile=1)
    forward, record, plan = saved(run, tmp_path)["master", "thread 1"][:3]
    assert (record["name"], record["ts"], plan["name"]) == ("record", forward["ts"], "plan")


def test_a_report_gives_each_reason_once():
    run = LastRun(
        on_master={"conv2d": "it is small", "sort": "it has no rule", "relu": "it is small"}
    )
    assert repr(run).splitlines()[3:] == [
        "on the master: conv2d, relu, because it is small",
        "on the master: sort, because it has no rule",
    ]


def test_another_executor_has_a_process_for_each_of_its_workers(pinned, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        run = train(pool, small_cnn(), split="batch", tile=1)
    tracks = saved(run, tmp_path)
    assert tiles_by_worker(tracks) == run.jobs_by_worker
    assert_tiles_lie_within_their_steps(tracks)


def test_a_run_that_stayed_on_the_master_has_no_workers(cluster, tmp_path):
    assert not saved(ap.distribute(conv(), cluster).last_run, tmp_path)
    tracks = saved(train(cluster, conv(), split="none"), tmp_path)
    assert [[event["name"] for event in events] for events in tracks.values()] == [["forward"]]
    assert "split is 'none'" in (tmp_path / "trace.json").read_text()


def test_a_trace_that_cannot_be_saved_names_its_path(tmp_path):
    with pytest.raises(ap.Error, match=r"Cannot save the trace to .*nowhere.*Name a file"):
        LastRun().save_trace(tmp_path / "nowhere" / "trace.json")
    with pytest.raises(TypeError, match="Give a file's name"):
        LastRun().save_trace(None)


class Shown(HTMLParser):
    """An object as IPython gives it to a notebook."""

    def __init__(self, value):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(DisplayFormatter().format(value)[0]["text/html"])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_a_notebook_shows_each_workers_part_of_a_run(cluster):
    run = train(cluster, small_cnn(), split="batch", tile=1)
    texts = Shown(run).texts
    assert texts[0].startswith(f"{run.jobs} jobs in ")
    for worker, jobs in run.jobs_by_worker.items():
        assert texts[texts.index(worker) + 1] == str(jobs)
    assert "table" not in Shown(LastRun()).tags


def test_a_notebook_shows_a_clusters_workers_and_none_of_its_secrets(master):
    shown = Shown(master)
    for worker in master.workers():
        assert {worker.name, worker.device, str(worker.pid)} <= set(shown.texts)
    assert master._address.password not in "".join(shown.texts)
    master.shutdown()
    assert Shown(master).texts == [f"Cluster at {master._address}, shut down"]


def test_names_stay_text_in_a_notebook(master):
    shown = Shown(LastRun(jobs_by_worker={MARKUP: 1}, on_master={MARKUP: MARKUP}))
    assert MARKUP in shown.texts and "img" not in shown.tags
    master._known_workers = lambda: [Worker(MARKUP, MARKUP, 1, MARKUP, "id")]
    shown = Shown(master)
    assert shown.texts.count(MARKUP) == 3 and "img" not in shown.tags
