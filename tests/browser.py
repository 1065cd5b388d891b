"""Start headless Chromium with no network access, and drive it through the DevTools protocol."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

_TIMEOUT_SECONDS = 120


def get_chromium_command(profile_directory):
    program = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    command = [program, "--headless", f"--user-data-dir={profile_directory}", "--no-first-run", "--disable-gpu"]
    command += ["--disable-quic", "--disable-sync", "--disable-background-networking", "--disable-component-update"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    return [*command, "--host-resolver-rules=MAP * ~NOTFOUND"]


class BrowserTab:
    """`errors` collects uncaught exceptions and the browser's own errors, such as a blocked request."""

    def __init__(self, process):
        self._process = process
        self._received = b""
        self._message_id = 0
        self._session = {}
        self.errors = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=1360, height=900, deviceScaleFactor=1, mobile=False)

    def call(self, method, **parameters):
        self._send(method, parameters)
        while (message := self._receive()).get("id") != self._message_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path):
        self._send("Page.navigate", {"url": Path(path).absolute().as_uri()})
        while self._receive().get("method") != "Page.frameNavigated":
            pass
        while self._receive().get("method") != "Page.loadEventFired":
            pass

    def evaluate(self, expression):
        response = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def list_texts(self, selector):
        """The text of each visible element that matches."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.filter(item => item.checkVisibility()).map(item => item.textContent)")

    def click(self, selector, x_fraction=0.5, y_fraction=0.5):
        """Click with the mouse, at a position within the first element that matches."""
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{element}.scrollIntoView({{block: 'center'}})")
        bounds = self.evaluate(f"{element}.getBoundingClientRect().toJSON()")
        position = {"x": bounds["x"] + x_fraction * bounds["width"], "y": bounds["y"] + y_fraction * bounds["height"]}
        for event_type in ("mouseMoved", "mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=event_type, button="left", clickCount=1, **position)

    def _send(self, method, parameters):
        self._message_id += 1
        message = {"id": self._message_id, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")

    def _receive(self):
        while b"\0" not in self._received:
            readable, _, _ = select.select([self._process.stdout], [], [], _TIMEOUT_SECONDS)
            chunk = self._process.stdout.read(1 << 20) if readable else b""
            assert chunk, "Chromium has exited, or does not respond"
            self._received += chunk
        text, _, self._received = self._received.partition(b"\0")
        message = json.loads(text)
        is_logged_error = message.get("method") == "Log.entryAdded" and message["params"]["entry"]["level"] == "error"
        if is_logged_error or message.get("method") == "Runtime.exceptionThrown":
            self.errors.append(message["params"])
        return message


@contextmanager
def open_browser_tab(profile_directory):
    # Chromium reads commands from descriptor 3, and writes to descriptor 4.
    redirection = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*redirection, *get_chromium_command(profile_directory), "--remote-debugging-pipe"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield BrowserTab(process)
        finally:
            process.terminate()
