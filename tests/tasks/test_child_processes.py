"""Processes that a task starts know the script's definitions and the user's own modules."""

import multiprocessing
import textwrap

from user_scripts import run_script

METHODS = [
    name for name in ("spawn", "forkserver") if name in multiprocessing.get_all_start_methods()
]
START = """
    import collections, functools, multiprocessing, os, threading
    from concurrent.futures import ProcessPoolExecutor
    import add_package as ap
    import helper

    with open("top level", "a") as file:
        file.write("ran")

    def run(task, *arguments):
        with ap.connect() as cluster:
            cluster.submit(int).result()
            modules = cluster._registry.codec._modules
            modules._gather = lambda _: modules._bundle
            os.remove("helper.py")  # As on a host that lacks the file.
            print(*cluster.map(task, *arguments), sep="\\n")
"""
HELPER = """
    class Doubles:
        def __len__(self): return 4
        def __getitem__(self, index): return 2 * index

    def negate(number): return -number
"""


def output_of(cluster, folder, code):
    script = textwrap.dedent(START) + textwrap.dedent(code)
    lines = run_script(cluster, folder, {"script.py": script, "helper.py": HELPER})
    assert (folder / "top level").read_text() == "ran"
    return lines


def test_a_data_loader_under_spawn_reads_the_scripts_and_a_modules_data_set(cluster, tmp_path):
    code = """
        Sample = collections.namedtuple("Sample", "value is_far")
        OFFSET = 0

        class Squares:
            def __init__(self): self.inner, self.maker = helper.Doubles(), os.getpid()
            def __len__(self): return len(self.inner)
            def __getitem__(self, index):
                return Sample(self.inner[index] ** 2 + OFFSET, os.getpid() != self.maker)

        def start(worker):
            global OFFSET
            OFFSET = 100

        def task(method):
            from torch.utils.data import DataLoader
            loader = DataLoader(
                Squares(), 4, num_workers=1, worker_init_fn=start, multiprocessing_context=method
            )
            (batch,) = loader
            return type(batch) is Sample, batch.value.tolist(), all(batch.is_far)

        run(task, ["spawn"])
    """
    assert output_of(cluster, tmp_path, code) == ["(True, [100, 104, 116, 136], True)"]


def test_pools_run_the_scripts_functions_however_they_arrived(cluster, tmp_path):
    code = f"""
        def plus_one(function):
            @functools.wraps(function)
            def wrapper(number): return function(number) + 1
            return wrapper

        @plus_one
        def decorated(number): return 10 * number

        @functools.cache
        def cached(number): return number + 5

        def twice(number): return 2 * number

        def nested(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply_async(twice, [4]).get(120)

        def task(method, given):
            context = multiprocessing.get_context(method)
            with ProcessPoolExecutor(1, context) as pool:
                functions = decorated, cached, twice, given, helper.negate
                answers = [pool.submit(function, 3).result() for function in functions]
                return answers, pool.submit(nested, method).result()

        run(task, {METHODS}, [twice] * 2)
    """
    assert output_of(cluster, tmp_path, code) == ["([31, 8, 6, 6, -3], 8)"] * len(METHODS)


def test_a_global_that_cannot_be_pickled_matters_only_where_it_is_used(cluster, tmp_path):
    code = """
        LOCK = None

        def needs_lock(): return LOCK
        def harmless(): return "fine"

        def task(method):
            global LOCK
            LOCK = threading.Lock()
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                return pool.submit(harmless).result(), str(pool.submit(needs_lock).exception())

        run(task, ["spawn"])
    """
    (line,) = output_of(cluster, tmp_path, code)
    assert line.startswith("('fine', \"needs_lock cannot go to a process that this task starts")
