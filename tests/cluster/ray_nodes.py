"""A real Ray cluster of several nodes on this machine, for tests run through tests/loopback.py."""

import contextlib
import os
import shutil
import tempfile

import ray
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 2, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}


@contextlib.contextmanager
def ray_nodes(nodes=2, **options):
    """Start a cluster, connect this process to it and yield it. `options` go to every node."""
    # Ray's sockets lie under this folder, and the path of a socket is limited to 107 bytes.
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    cluster = Cluster()
    try:
        cluster.add_node(**NODE | options, include_dashboard=False, temp_dir=folder)
        for _ in range(nodes - 1):
            cluster.add_node(**NODE | options)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
