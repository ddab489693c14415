"""A Ray cluster that connects only to the loopback interface."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from adjudge.models.local.artifacts import get_home_directory

REPOSITORY_ROOT = Path(__file__).parents[1]

# Ray reads these two variables on import, so this module must be imported first.
_IS_IMPORTED_BEFORE_RAY = "ray" not in sys.modules
# On any system, this keeps Ray's own addresses on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# Otherwise a Ray call outside `start_local_cluster` starts a cluster with Ray's default settings.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

# `Cluster` gives each node an atexit hook, which is its last reference after shutdown. A child forked by
# multiprocessing clears those hooks, which would destroy the node's gRPC channel in a process that has none
# of gRPC's threads: a segmentation fault. These references keep the nodes alive.
_nodes: list[Any] = []


@contextmanager
def start_local_cluster(cpu_count: int) -> Iterator[Any]:
    """Start a head node with `cpu_count` CPUs, and connect this process to it."""
    assert _IS_IMPORTED_BEFORE_RAY, "Ray was imported too early to be kept on loopback."
    with TemporaryDirectory() as directory:
        # Without this file, Ray queries cloud metadata endpoints, even with usage statistics off.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": directory,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "ADJUDGE_HOME": str(get_home_directory()),
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            # With usage statistics off, the head node still posts one report. An empty URL opens no socket.
            "RAY_USAGE_STATS_REPORT_URL": "",
        }
        with patch.dict(os.environ, variables):
            import ray
            from ray.cluster_utils import Cluster

            cluster, sigterm_handler = Cluster(), signal.getsignal(signal.SIGTERM)
            try:
                add_node(cluster, num_cpus=cpu_count, include_dashboard=False, object_store_memory=2**29)
                cluster.connect()
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
                signal.signal(signal.SIGTERM, sigterm_handler)
                # A forked child must not be the process that collects a gRPC channel in a reference cycle.
                gc.collect()


def add_node(cluster: Any, **node_options: Any) -> Any:
    """Start a node that, like a real cluster's, does not inherit the opt-out that importing adjudge sets."""
    opt_out = os.environ.pop("ORT_DISABLE_TELEMETRY")
    try:
        _nodes.append(cluster.add_node(**node_options))
    finally:
        os.environ["ORT_DISABLE_TELEMETRY"] = opt_out
    return _nodes[-1]
