"""Measuring a host's load for a dashboard never ends its supervisor."""

import shutil
import threading

from add_package.broker.hosts import Host
from add_package.worker.host_load import HostLoad


def test_a_host_that_is_out_of_threads_reports_no_gpus(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda name, path: name)
        patch.setattr(threading.Thread, "start", refuse)
        host = HostLoad().added_to(Host("laptop", "id", "direct", ready=True), is_watched=True)
    assert host.memory_percent and not host.gpus
