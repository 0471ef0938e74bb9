"""Runs a user's script in a process of its own."""

import os
import subprocess
import sys
import textwrap

START = """
    import subprocess, sys, threading, joblib, psutil, add_package as ap
    from add_package.cluster import state
    from add_package.cluster.connect import default_cluster

    def command(*words):
        subprocess.run([sys.executable, "-m", "add_package", *words], check=True, stdout=-3)
"""


def run_program(code, **env):
    script = textwrap.dedent(START) + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, **env}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def run_script(cluster, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    env = {**os.environ, "ADD_PACKAGE_URL": cluster._address.url(), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, folder / "script.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()
