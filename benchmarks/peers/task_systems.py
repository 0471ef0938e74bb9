"""Starts each task system with two workers that run `identity`, for `benchmarks/tasks.py`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path[1:2]])
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


class System(NamedTuple):
    """A running system. `submit` returns a handle, and `result` waits for that handle's value."""

    submit: Callable[[Any], Any]
    result: Callable[[Any], Any]


def identity(value: Any) -> Any:
    return value


@contextlib.contextmanager
def own_redis() -> Iterator[str]:
    """Runs a private Redis, and gives its URL."""
    from add_package.broker.server import RedisServer, new_address

    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(address := new_address(), Path(folder))
        server.start()
        try:
            yield f"redis://:{address.password}@{address}"
        finally:
            server.stop()


@contextlib.contextmanager
def _workers(count: int, code: str, url: str) -> Iterator[None]:
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    options["env"] = {**os.environ, "URL": url, "C_FORCE_ROOT": "1"}
    processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def ours(url: str | None = None) -> Iterator[System]:
    import add_package as ap

    with ap.local(2, device="cpu", redis_url=url) as cluster:
        yield System(lambda value: cluster.submit(identity, value), lambda future: future.result())


@contextlib.contextmanager
def ours_through_redis() -> Iterator[System]:
    """Runs add_package as between computers, where large values cannot go through files."""
    with own_redis() as url, ours(url) as system:
        yield system


@contextlib.contextmanager
def ray() -> Iterator[System]:
    import ray

    with ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR"):
        yield System(ray.remote(identity).remote, ray.get)


@contextlib.contextmanager
def dask() -> Iterator[System]:
    from dask.distributed import Client

    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        yield System(lambda value: client.submit(identity, value, pure=False), lambda f: f.result())


def celery_task(url: str) -> Any:
    from celery import Celery

    app = Celery(broker=url, backend=url)
    app.conf.update(task_serializer="pickle", result_serializer="pickle", accept_content=["pickle"])
    return app.task(identity)


@contextlib.contextmanager
def celery() -> Iterator[System]:
    code = (
        "import os; from peers.task_systems import celery_task;"
        "celery_task(os.environ['URL']).app.worker_main(['worker', '--concurrency=2'])"
    )
    with own_redis() as url, _workers(1, code, url):
        yield System(celery_task(url).delay, lambda result: result.get(interval=0.001))


@contextlib.contextmanager
def rq() -> Iterator[System]:
    """Runs RQ with the worker that does not fork for each job, which is its faster one."""
    import redis
    import rq

    def result(job: Any) -> Any:
        while not (latest := job.latest_result(timeout=1)):
            time.sleep(0.001)
        return latest.return_value

    code = (
        "import os, redis, rq;"
        "rq.SimpleWorker(['default'], connection=redis.from_url(os.environ['URL'])).work()"
    )
    with own_redis() as url, _workers(2, code, url):
        queue = rq.Queue(connection=redis.from_url(url))
        yield System(lambda value: queue.enqueue(identity, value), result)


ALL = {
    "add_package": ours,
    "add_package all-redis": ours_through_redis,
    "ray": ray,
    "dask": dask,
    "celery": celery,
    "rq": rq,
}
