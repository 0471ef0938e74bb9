"""The order in which a master's jobs enter Redis."""

from add_package.broker import backlog as backlog_module
from add_package.broker.backlog import Backlog
from add_package.broker.submission import Submission


def filled(**names_by_thread):
    """Returns a backlog with a task for each letter. A capital letter is a tile."""
    backlog = Backlog()
    for thread, names in enumerate(names_by_thread.values()):
        for name in names:
            task = {"lane": "tasks::", "family": "0001"} if name.islower() else {}
            backlog.add(Submission(None, name=name, **task), thread)
    return backlog


def admit(backlog, workers, refused=""):
    """Returns the jobs that the backlog lets in."""
    opened = []
    backlog.admit(workers, lambda job: job.name not in refused and not opened.append(job))
    return opened


def names(jobs):
    return "".join(job.name for job in jobs)


def test_threads_take_turns_and_a_withdrawn_job_is_dropped():
    backlog = filled(first="ABCD", second="XY")
    list(backlog)[1].is_withdrawn = True
    assert names(admit(backlog, workers=1)) == "AXYCD"
    assert not backlog


def test_a_job_that_must_wait_holds_up_only_its_own_thread():
    backlog = filled(first="ABC", second="XYZ")
    assert names(admit(backlog, workers=1, refused="B")) == "AXYZ"
    assert names(admit(backlog, workers=1)) == "BC"


def test_tasks_enter_as_fast_as_they_are_done(monkeypatch):
    monkeypatch.setattr(backlog_module, "_LOOKAHEAD_SECONDS", 3600)
    backlog = filled(only="abcdefgh")
    opened = admit(backlog, workers=1)
    assert (names(opened), admit(backlog, workers=1)) == ("abcd", [])
    backlog.note_closed(opened[0])
    assert names(admit(backlog, workers=1)) == "ef"
    monkeypatch.setattr(backlog_module, "_LOOKAHEAD_SECONDS", -1)
    backlog.note_closed(opened[1])
    assert (admit(backlog, workers=1), names(backlog)) == ([], "gh")


def test_a_far_worker_makes_the_master_send_further_ahead(monkeypatch):
    monkeypatch.setattr(backlog_module, "_LOOKAHEAD_SECONDS", 3600)
    monkeypatch.setattr(backlog_module, "_REMEMBERED_SECONDS", 3600)
    backlog = filled(only="abcdefghijkl")
    opened = admit(backlog, workers=1)
    for seconds in (0.03, 0.0002):
        backlog.note_round_trip(seconds)
    backlog.note_closed(opened[0])
    assert names(admit(backlog, workers=1)) == "efgh"
