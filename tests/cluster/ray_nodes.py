"""A real Ray cluster of several nodes on this machine, for tests run through tests/loopback.py."""

import contextlib
import os
import tempfile
from unittest import mock

import ray
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 2, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}


@contextlib.contextmanager
def ray_nodes(nodes=2, **options):
    """Start a cluster, connect this process to it and yield it. `options` go to every node."""
    with (
        # Ray's sockets lie under this folder, and the path of a socket is limited to 107 bytes.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_USAGE_STATS_ENABLED="0"),
    ):
        cluster = Cluster()
        try:
            cluster.add_node(**NODE | options, include_dashboard=False)
            for _ in range(nodes - 1):
                cluster.add_node(**NODE | options)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
