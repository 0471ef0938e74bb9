"""The page follows a host that was started over SSH: its GPUs, its files, and its loss."""

import os
import time

import add_package as ap
from center_fixture import needs_root, needs_sshd, script
from dashboard_fixtures import MARKUP, Page, state
from support import for_each, wait_until

# The form is that of nvidia-smi, which prints "[N/A]" for what it cannot tell.
NVIDIA_SMI = f"""
case "$1" in --query-gpu=name,utilization.gpu,memory.used,memory.total) ;; *) exit 0;; esac
touch "$0.asked"
echo 'name, utilization.gpu [%], memory.used [MiB], memory.total [MiB]'
echo 'NVIDIA GeForce RTX 3060 Laptop GPU, 87, 3072, 6144'
echo '{MARKUP}, [N/A], 1024, 2048'
"""


@needs_sshd
@needs_root
def test_a_hosts_gpus_its_files_and_its_loss_in_mid_sweep(center, chromium, dashboard, tmp_path):
    tool = script(tmp_path / "bin" / "nvidia-smi", NVIDIA_SMI)
    (folder := tmp_path / "photos").mkdir()
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]
    laptop = center.host(env={"PATH": f"{tool.parent}:{os.environ['PATH']}"}, prefix=hiding)
    center.json("up", "--workers-per-host", 1, laptop)
    assert not tool.with_suffix(".asked").exists()
    page = Page(chromium, dashboard.url)
    card = page.wait_for(".host", "RTX 3060 Laptop GPULoad87%Memory3.0 of 6.0 GB")
    assert f"GPU 1{MARKUP}Memory1.0 of 2.0 GB" in card and not page.texts("img")

    (folder / "large").write_bytes(os.urandom(3_000_000))
    gate = str(tmp_path / "go")

    def measure(path):
        time.sleep(0 if os.path.exists(gate) else 0.5)  # noqa: PTH110
        return path.stat().st_size

    with ap.connect() as cluster:
        results = cluster.map(measure, [ap.share(folder, cluster) / "large"] * 400)
        row = page.wait_for(".run", "Sending photos3.0 MB of 3.0 MB, nothing more is asked for")
        assert "127.0.0.1-0 100%" in row
        page.wait_for(".run.running", "127.0.0.1-0 ")
        (agent,) = center.running("add_package.worker.agent")
        asleep = [agent, *agent.children(recursive=True)]
        for_each(asleep, lambda process: process.suspend())
        page.wait_for(".host.lost", "127.0.0.1 is lost: it is asleep, off or cut off.")
        page.wait_for("#verdict", "Lost just now: 127.0.0.1-0.")
        assert "RTX" not in page.texts(".host.lost")[0] and page.texts(".run.running")
        assert page.fits(390)
        (tmp_path / "go").touch()
        assert list(results) == [3_000_000] * 400
        page.wait_for(".run.finished", "400 of 400 tasks, finished")
    for_each(asleep, lambda process: process.resume())
    wait_until(lambda: {host["state"] for host in state(dashboard)["hosts"]} == {"ready"})
    center.run("down")
