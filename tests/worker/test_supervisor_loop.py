import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from add_package import system
from add_package.worker.supervisor_loop import SupervisorLoop


def test_calls_run_on_the_loops_thread_and_their_errors_do_not_end_it(monkeypatch):
    monkeypatch.setattr(system, "on_termination", lambda action: None)
    loop = SupervisorLoop()

    def call_and_stop():
        try:
            with pytest.raises(ZeroDivisionError):
                loop.call(lambda: 1 / 0)
            return loop.call(threading.get_ident)
        finally:
            loop.stop()

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(call_and_stop)
        ticks = list(loop.ticks(lambda: True))
    assert thread.result() == threading.get_ident()
    assert len(ticks) >= 2
