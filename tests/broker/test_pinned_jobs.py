"""A job that is pinned to a busy worker is stolen, or waits, as its policy says."""

import threading

import pytest

import add_package as ap
from add_package.broker.submission import Completions, Submission
from add_package.replication.messages import CopyFailed
from add_package.training.messages import RoundJob
from add_package.wire.blob import Blob
from add_package.worker.probe import ProbeJob
from support import client, kill, master_key, wait_until
from task_fixtures import hold, release, runs, unheard_of
from training_fixtures import Counter, Numbers, assert_saw_once, loader, mean_target, sgd


@pytest.mark.parametrize("ending", ["its worker is free", "its worker dies"])
def test_a_job_that_may_not_be_stolen_waits_for_its_worker(
    cluster, master, tmp_path, monkeypatch, ending
):
    task = master.options(retries=0).submit(unheard_of(hold), tmp_path, "task")
    (pid,) = wait_until(lambda: runs(tmp_path, "task"))
    (busy,) = (worker for worker in cluster.workers() if worker.pid == pid)

    # A probe may be stolen here only if it has this padding.
    stealable, usual = Blob([b"may be stolen"]), ProbeJob.policy
    policy = property(lambda job: usual._replace(may_be_stolen=job.padding == stealable.ref))
    monkeypatch.setattr(ProbeJob, "policy", policy)

    def pin(padding):
        job, completions = ProbeJob(padding.ref, computes=False), Completions()
        master._queue.submit(Submission(job, [padding], pin=busy.id), completions)
        return completions

    try:
        # The last would be the first to go, so the one before it shows that it was passed over.
        _, stolen, waiting = master.submit(int).result(), pin(stealable), pin(Blob([b"waits"]))
        assert stolen.get(timeout=60).outcome.worker_id != busy.id
        key = master_key(master, f"pinned:{busy.id}")
        assert (client(cluster._address).llen(key), waiting.empty()) == (1, True)
        if ending == "its worker dies":
            kill(pid)
            assert isinstance(task.exception(), ap.WorkerLost)
    finally:
        release(tmp_path)
    ran_on = waiting.get(timeout=60).outcome.worker_id
    assert (ran_on == busy.id) == (ending == "its worker is free")


def test_a_round_waits_for_the_worker_that_has_its_replica(
    cluster, master, spread, tmp_path, monkeypatch
):
    server, submit, complete = client(cluster._address), master._queue.submit, Submission.complete
    failures, held = [], []

    def release_once_a_round_could_have_been_stolen():
        def another_has_idled():
            seconds, _ = server.time()
            waiting = server.hgetall(f"add-package:{cluster._address.cluster}:waiting")
            return any(0 < int(since) < (seconds - 1) * 1000 for since in waiting.values())

        try:
            wait_until(lambda: failures or another_has_idled())
        finally:
            release(tmp_path)

    def submit_behind_a_task(submission, reply_to):
        if isinstance(submission.job, RoundJob) and spread and not held:
            held.append(cluster.submit(unheard_of(hold), tmp_path, "task"))
            wait_until(lambda: runs(tmp_path, "task"))
            threading.Thread(target=release_once_a_round_could_have_been_stolen).start()
        submit(submission, reply_to)

    def note_failures(submission, outcome):
        if isinstance(result := getattr(outcome, "result", None), CopyFailed):
            failures.append(result)
        complete(submission, outcome)

    monkeypatch.setattr(Submission, "complete", note_failures)
    master._queue.submit, model = submit_behind_a_task, Counter()
    batches = loader(Numbers(1200, lambda index: None), 4, shuffle=False)
    loss = ap.train_epoch(model, batches, mean_target, sgd(model), master)
    assert_saw_once(model, loss, range(1200))
    assert (held[0].result(), failures) == ("task", [])
