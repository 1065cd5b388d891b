"""A real Ray cluster on loopback, in a subprocess. The benchmarks use it too."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use 127.0.0.1 on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "test-token",
}


class ClusterHandle:
    """Controls the subprocess that runs `run_cluster`."""

    def __init__(self, process, home_directory):
        self._process = process
        self.pid = process.pid
        self.home_directory = Path(home_directory)
        self.address = process.stdout.readline().strip()

    def kill_second_node(self):
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "killed\n"


@contextmanager
def start_two_nodes():
    """Start a cluster of two nodes with one core each, and yield its `ClusterHandle`."""
    with tempfile.TemporaryDirectory(prefix="ray") as home_directory:
        # Without this file, Ray queries the cloud providers' metadata endpoints, even with usage reports disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("min_workers: 0\n")
        environment = os.environ | RAY_ENVIRONMENT | dict.fromkeys(["HOME", "RAY_TMPDIR", "TMPDIR"], home_directory)
        command = [sys.executable, __file__]
        with subprocess.Popen(
            command, env=environment, cwd=home_directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield ClusterHandle(process, home_directory)


def run_cluster():
    """Print the cluster's address, and run until stdin closes. A line on stdin kills the second node."""
    from ray.cluster_utils import Cluster

    node_options = {"num_cpus": 1, "object_store_memory": 300 << 20, "node_ip_address": "127.0.0.1"}
    # Detect a dead node in 3 s instead of 30 s.
    health_check_config = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 3,
    }
    head_options = node_options | {"include_dashboard": False, "_system_config": health_check_config}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
    try:
        second_node = cluster.add_node(**node_options)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second_node, allow_graceful=False)
            print("killed", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    run_cluster()
