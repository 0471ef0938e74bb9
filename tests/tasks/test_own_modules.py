"""A script's definitions and the modules beside it reach a host that lacks their files."""

from user_scripts import run_script


def test_a_scripts_functions_classes_and_modules_travel_and_edits_are_fresh(cluster, tmp_path):
    script = """
        import dataclasses, importlib, os, pathlib, add_package as ap
        import helper
        FACTOR = 2

        @dataclasses.dataclass
        class Box:
            value: int
            def scaled(self): return self.value * FACTOR

        def task(box):
            from tools.inner import late  # The script itself never imports these.
            import plain.deep
            return Box(box.scaled() + helper.value() + late() + plain.deep.VALUE)

        with ap.connect() as cluster:
            cluster.submit(int).result()
            for name in ("tools", "plain", "helper.py"):  # As on a host that lacks the files.
                os.rename(name, name + ".away")
            modules = cluster._registry.codec._modules
            modules._gather = lambda _: modules._bundle
            boxes = set(box.value for box in cluster.map(task, [Box(1)] * 20))
            box = cluster.submit(task, Box(0)).result()
            FACTOR = 0
            print(boxes, type(box) is Box, box.scaled())
            for name in ("tools", "plain", "helper.py"):
                os.rename(name + ".away", name)
            del modules._gather
            pathlib.Path("helper.py").write_text("def value(): return open('note').read()")
            importlib.reload(helper)
            print(cluster.submit(helper.value).result())
    """
    for number in (10, 20):
        files = {
            "script.py": script,
            "helper.py": f"def value(): return {number}",
            "tools/__init__.py": f"BASE = {10 * number}",
            "tools/inner.py": "from . import BASE\ndef late(): return BASE",
            "plain/deep.py": "VALUE = 1000",
            "numpy/notes.py": "raise SystemExit",
            "note": "relative",
        }
        assert run_script(cluster, tmp_path, files) == [
            f"{{{1002 + 11 * number}}} True 0",
            "relative",
        ]


def test_a_task_sees_the_script_as_the_script_does(cluster, tmp_path):
    script = """
        import functools, pickle, sys, timeit, add_package as ap

        class Net: pass

        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        def task():
            return fib(80), timeit.mine(), sys.argv, pickle.dumps(Net())

        with ap.connect() as cluster:
            print(cluster.submit(task).result() == task())
    """
    files = {"script.py": script, "timeit.py": "def mine(): return 'mine'"}
    assert run_script(cluster, tmp_path, files) == ["True"]
    assert cluster.submit(eval, "__import__('timeit').default_timer() > 0").result()


def test_a_module_that_a_host_lacks_is_named_with_the_worker(cluster, tmp_path):
    script = """
        import sys, add_package as ap
        sys.path.append("site-packages")
        import installed_here
        with ap.connect() as cluster:
            error = cluster.submit(installed_here.f).exception()
            print(repr(error), cluster.submit(abs, -1).result())
    """
    files = {"script.py": script, "site-packages/installed_here.py": "def f(): pass"}
    (line,) = run_script(cluster, tmp_path, files)
    assert line.startswith("ModuleNotFoundError(\"No module named 'installed_here' on worker ")
    assert line.endswith(" 1")
