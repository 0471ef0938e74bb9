"""A dashboard's server, its page in a browser, and snapshots that no cluster has made."""

import contextlib
import http.client
import json
import re
import threading
import time

from add_package.broker.master_status import MasterStatus
from add_package.broker.telemetry import TelemetryReport
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.server import Dashboard
from support import wait_until

MARKUP = "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def serving(host="127.0.0.1"):
    with Dashboard(host, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)

    def texts(self, selector):
        """Returns the visible texts in one step, since the page may change between two."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(node => node.checkVisibility()).map(node => node.textContent)"""
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, text=""):
        """Returns the first text that holds `text`, which may be a pattern, once there is one."""

        def is_there():
            time.sleep(0.1)
            return [found for found in self.texts(selector) if re.search(pattern, found)]

        pattern = text if isinstance(text, re.Pattern) else re.escape(text)
        try:
            return wait_until(is_there)[0]
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self.texts(selector)}") from None

    def fits(self, width):
        """Says whether the page needs no sideways scrolling in a window of this width."""
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        script = """return [...document.querySelectorAll("body, body *")]
            .every(node => node.getBoundingClientRect().right <= innerWidth)"""
        try:
            return self.browser.execute_script(script)
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def request(port, path="/", method="GET", **headers):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def state(server):
    time.sleep(0.05)
    return json.loads(request(server.port, "/state")[1])


def report(master, tile_map=None, is_measuring=False):
    return TelemetryReport(master, {}, {}, {}, tile_map, 0, is_measuring)


def status(master, unanswered=0, done=(), time=0, **more):
    return MasterStatus(master, master, time, unanswered, dict(done), {}, 0, **more)


def snapshot(time=0, hosts=(), workers=(), holders=(), reports=(), statuses=()):
    return ClusterSnapshot(time, [*hosts], [*workers], dict(holders), [*reports], [*statuses])
