"""Each name, command, option, JSON key and variable that release 0.1.0 documented still works."""

import json
import socket
import sys
import urllib.request
from importlib.metadata import entry_points

import pytest
from PIL import Image

from .user import ADD_PACKAGE, FILES, PROGRAMS, assert_has_form, free_port

STATUS = {
    "workers": [{"name": "", "host": "", "pid": 0, "device": "", "jobs_done": 0, "link": ""}],
    "hosts": [{"name": "", "link": "", "python": "", "torch": "", "add_package": ""}],
    "lost": {},
}


def test_the_public_names_work_and_write_the_same_kind_of_trace(owner, redis_url):
    owner.run(PROGRAMS / "public_names.py", owner.url, redis_url)
    new, old = (json.loads((f / "trace.json").read_text()) for f in (owner.folder, FILES / "trace"))
    assert_has_form(new, {**old, "traceEvents": []})
    assert new["version"] == old["version"]
    slices, earlier = ([e for e in trace["traceEvents"] if e["ph"] == "X"] for trace in (new, old))
    assert {"forward", "backward", "record", "plan"} <= {event["name"] for event in slices}
    for name in ("forward", "fetch tile", "compute tile", "send tile"):
        assert_has_form(*([e for e in each if e["name"] == name] for each in (slices, earlier)))


def test_status_logs_invite_and_doctor(owner, user):
    assert_has_form(owner.json("status"), STATUS)
    assert_has_form(user.json("status", ADD_PACKAGE_URL=owner.url), STATUS)
    with owner.running("status", "--watch", "--json") as watch:
        for _ in range(2):
            assert_has_form(json.loads(watch.stdout.readline()), STATUS)
    assert "laptop2" in owner.run(*ADD_PACKAGE, "logs").stdout
    assert list(owner.json("logs", "laptop2")["logs"]) == ["laptop2"]
    assert_has_form(owner.json("invite", "--address", "127.0.0.1"), {"line": "", "url": ""})
    checks = {"checks": [{"host": "", "check": "", "verdict": "", "text": ""}]}
    assert_has_form(owner.json("doctor", "--no-center-worker"), checks)


def test_demo(owner):
    Image.linear_gradient("L").resize((32, 32)).save(owner.folder / "mine.png")
    figures = owner.json("demo", "--image", "mine.png", "--out", "clean.png")
    numbers = "plain_seconds seconds speedup largest_difference noisy_db denoised_db"
    assert_has_form(figures, dict.fromkeys(numbers.split(), 0) | {"tiles_by_worker": {}})
    with Image.open(figures["picture"]) as picture:
        assert picture.filename.endswith("clean.png")


def test_dashboard(owner):
    with owner.running("dashboard", "--host", "127.0.0.1", "--port", 0, "--json") as dashboard:
        answer = json.loads(dashboard.stdout.readline())
        assert answer["url"] == f"http://127.0.0.1:{answer['port']}/" and answer["version"]
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with browser.open(answer["url"]) as page, browser.open(answer["url"] + "state") as state:
            assert page.headers.get_content_type() == "text/html"
            text = state.read().decode()
    assert json.loads(text)["version"] and "laptop2" in text


def test_up_takes_each_option_and_down_ends_it(user):
    """The list names only the center, so the options for other hosts are merely accepted."""
    files = user.json("up", "--write-scripts", "scripts")["files"]
    assert files and all((user.folder / file).is_file() for file in files)
    (user.folder / "known").touch()
    port = free_port()
    try:
        answer = user.json(
            *("localhost", "--hosts", FILES / "hosts" / "center.txt", "--port", port),
            *("-i", user.home / "id_ed25519", "--known-hosts", "known", "--accept-new-host-keys"),
            *("--python", sys.executable, "--install", "--workers-per-host", 3, "--link", "auto"),
            command=("-m", "init_compute"),
        )
        assert_has_form(answer, STATUS)
        assert ([w["device"] for w in answer["workers"]], answer["failed"]) == (["cpu"], {})
        socket.create_connection(("127.0.0.1", port)).close()
        assert json.loads((user.home / "cluster.json").read_text())["version"]
    finally:
        stopped = user.json("down")
    assert_has_form(stopped, {"stopped": [""], "failed": {}})
    assert user.json("status", code=1)["error"]


def test_a_task_without_workers_waits_as_long_as_it_is_told(user, redis_url):
    user.json("up", "--no-center-worker", "--redis-url", redis_url, "--port", free_port())
    program = (
        "import add_package as ap\n"
        "assert isinstance(ap.connect().submit(int).exception(), ap.NoWorkers)"
    )
    try:
        user.run("-c", program, ADD_PACKAGE_WAIT=0.1)
        assert "ADD_PACKAGE_WAIT" in user.run("-c", program, code=1, ADD_PACKAGE_WAIT="x").stderr
        assert "ADD_PACKAGE_LINGER" in user.json("up", code=2, ADD_PACKAGE_LINGER="x")["error"]
    finally:
        user.json("down")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("bench", "denoiser resnet-inference resnet-training wide-layers lenet"),
        ("bench", "auto space channel"),
        ("doctor", "--hosts -i --known-hosts --accept-new-host-keys --python --install --link"),
        ("doctor", "HOST --workers-per-host --redis-url --port"),
    ],
)
def test_what_takes_too_long_to_run_is_still_offered(user, command, words):
    offered = user.run(*ADD_PACKAGE, command, "--help", COLUMNS=500).stdout
    assert [word for word in words.split() if word not in offered] == []


def test_the_installed_commands_and_wrong_usage(user):
    installed = entry_points(group="console_scripts")
    assert all(callable(installed[name].load()) for name in ("add-package", "init_compute.py"))
    assert user.run(*ADD_PACKAGE, "--version").stdout[0].isdigit()
    user.run(*ADD_PACKAGE, "status", "--no-such-option", code=2)
