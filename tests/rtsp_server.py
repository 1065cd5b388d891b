"""A real RTSP server on loopback, with a camera that plays a video in a loop."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote

from helpers import REPOSITORY, find_free_port, is_listening, wait_until

PASSWORD = "s3cret@word"


def find_mediamtx():
    """`make system` installs it under .tools."""
    return shutil.which("mediamtx", path=os.pathsep.join([str(REPOSITORY / ".tools/bin"), os.environ["PATH"]]))


class RtspCamera:
    """MediaMTX, with only its RTSP listener, and the ffmpeg program that publishes `video_path` to it."""

    def __init__(self, video_path, directory):
        self.port = find_free_port()
        self.public_url = f"rtsp://127.0.0.1:{self.port}/gate"
        self.url = self.public_url.replace("://", f"://viewer:{quote(PASSWORD)}@")
        self.processes = []
        self._video_path = video_path
        self._config_path = Path(directory, "mediamtx.yml").absolute()
        self._log_path = Path(directory, "mediamtx.log")
        disabled_services = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
        permissions = [{"action": "publish"}, {"action": "read"}]
        config = {
            **dict.fromkeys(disabled_services, False),
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "viewer", "pass": PASSWORD, "permissions": permissions}],
            "paths": {"gate": {}},
        }
        self._config_path.write_text(json.dumps(config))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.stop()

    def start(self):
        try:
            with self._log_path.open("wb") as log_file:
                self._start_process([find_mediamtx(), self._config_path], log_file)
                wait_until(lambda: is_listening(self.port))
                input_arguments = ["-loglevel", "error", "-re", "-stream_loop", "-1", "-i", self._video_path]
                output_arguments = ["-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", self.url]
                self._start_process(["ffmpeg", *input_arguments, *output_arguments], log_file)
            wait_until(lambda: "is publishing" in self._log_path.read_text())
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes.clear()

    def _start_process(self, command, log_file):
        self.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file))
