"""Writes a sharded buffer's folder and a mirror's objects. As with samples.py, never make them again.

    python tests/loopback.py tests/released/cluster_samples.py FOLDER

The tests that open them are in tests/cluster, beside their servers.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import boto3
import numpy as np
from gymnasium.spaces import Discrete
from moto.server import ThreadedMotoServer
from samples import STACK, _create, _play, archive, step

import mmreplay
from mmreplay.ray import ShardedBuffer

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / "support"), str(TESTS / "cluster")]
import loopback  # noqa: E402
from ray_nodes import ray_nodes  # noqa: E402


def sharded(path):
    """Only `0.adds` and `1.adds` know that the last batches were numbers 3 and 4 of the writer "sample"."""
    with ray_nodes(), ShardedBuffer(path, STACK, Discrete(5), shards=2, seed=0) as buffer:
        buffer._outbox._client = "sample"
        for stream, first, end in ((0, 0, 7), (1, 0, 7), (0, 7, 10), (1, 7, 20)):
            steps = [step(STACK, number, stream) for number in range(first, end)]
            buffer.extend(*map(np.array, zip(*steps, strict=True)), stream=stream)
            if (stream, first) == (1, 0):
                buffer.checkpoint("seven")
        buffer.update_priorities([3], [9.5])


def mirror(path):
    """Its second sync stopped right after the commit, so the index lists staged objects too."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    client = boto3.client("s3")
    client.create_bucket(Bucket="sample")
    with _create(path.with_name("source"), STACK) as buffer:
        _play(buffer, STACK, range(10))
        buffer.checkpoint("ten")
        mmreplay.sync(buffer.path, "s3://sample/store")
        _play(buffer, STACK, range(10, 30))
        buffer.update_priorities([3], [9.5])
    with mock.patch("mmreplay.mirrors.objects.Objects._tidy"):
        mmreplay.sync(buffer.path, "s3://sample/store")
    for entry in client.list_objects_v2(Bucket="sample")["Contents"]:
        (file := path.parent / entry["Key"]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(client.get_object(Bucket="sample", Key=entry["Key"])["Body"].read())
    server.stop()


if __name__ == "__main__":
    if not loopback.is_isolated():
        sys.exit("Run this through tests/loopback.py, so that it reaches no other host.")
    archive([sharded, mirror], Path(sys.argv[1]))
