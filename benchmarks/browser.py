"""The system's Chromium, without a window, for the dashboard's tests and its benchmark."""

import os
import shutil

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")


def open_chromium():
    from selenium import webdriver

    # Given a driver, Selenium downloads none. This also keeps it from sending statistics.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in (
        "--headless",
        "--no-sandbox",  # Which cannot start for root, or in most containers.
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--window-size=1200,900",
        # Nothing but loopback can be reached.
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
