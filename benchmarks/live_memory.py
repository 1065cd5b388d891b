"""Watch an RTSP stream on loopback for half an hour, and sample the memory of `vidprep predict`.

    python benchmarks/live_memory.py [--minutes 30]

The server is stopped and restarted every five minutes. The model and the stream are tiny, so that little CPU is
needed. It needs the programs that `make system` installs, and fails if memory grows after the first restart.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

TESTS_DIRECTORY = Path(__file__).absolute().parents[1] / "tests"
sys.path.insert(0, str(TESTS_DIRECTORY))

from helpers import TINY_MODEL_ARGUMENTS, VIDPREP_COMMAND, generate_tinted_frames, write_video  # noqa: E402
from rtsp_server import RtspCamera  # noqa: E402

RESTART_INTERVAL_MINUTES = 5
OUTAGE_SECONDS = 3
MAX_GROWTH_MB = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, default=30)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        size = (320, 180)
        frames = [frame for colour in ("red", "blue") for frame in generate_tinted_frames(colour, 0, 25, size)]
        options = {"crf": "28", "x264-params": "keyint=10"}
        video_path = write_video(Path(directory, "camera.mp4"), frames, "libx264", fps=5, options=options)
        updates_path = Path(directory, "updates.jsonl")
        with RtspCamera(video_path, directory) as camera, updates_path.open("wb") as updates_file:
            samples_mb = watch_camera(camera, directory, updates_file, args.minutes)
        print(dict(Counter(json.loads(line)["type"] for line in updates_path.read_text().splitlines())))
    steady_samples_mb = samples_mb[RESTART_INTERVAL_MINUTES:] or samples_mb
    growth_mb = max(steady_samples_mb) - steady_samples_mb[0]
    print(f"Growth after the first restart: {growth_mb:.1f} MB")
    return 0 if growth_mb <= MAX_GROWTH_MB else 1


def watch_camera(camera, output_directory, updates_file, minutes):
    """Return the anonymous resident memory at the end of each minute.

    The pages of libraries are excluded, because Linux evicts them at any time, which would hide a leak.
    """
    options = ["--window", "2", "--jsonl", "--out", output_directory, *TINY_MODEL_ARGUMENTS]
    command = [*VIDPREP_COMMAND, "predict", TESTS_DIRECTORY / "format1/last.pt", camera.url, *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS_DIRECTORY.parent, TESTS_DIRECTORY)))}
    samples_mb = []
    with psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=updates_file) as process:
        try:
            for minute in range(1, minutes + 1):
                time.sleep(60)
                memory = process.memory_info()
                samples_mb.append((memory.rss - memory.shared) / 1e6)
                print(f"{minute:3} min  {samples_mb[-1]:7.1f} MB  {process.num_threads()} threads", flush=True)
                if minute % RESTART_INTERVAL_MINUTES == 0 and minute < minutes:
                    camera.stop()
                    time.sleep(OUTAGE_SECONDS)
                    camera.start()
        finally:
            process.send_signal(signal.SIGTERM)
    return samples_mb


if __name__ == "__main__":
    sys.exit(main())
