"""`sync`, `open` and `inspect` on moto's S3 server."""

import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import uuid

import boto3
import numpy as np
import pytest
import zarr
from mirroring import contents, flip, go_on, new_store, play
from moto.server import DomainDispatcherApplication, create_backend_app
from released import samples
from werkzeug.serving import make_server
from werkzeug.test import Client

import mmreplay
from mmreplay.mirrors.s3 import bucket

pytestmark = pytest.mark.usefixtures("no_syncs")
PAGE = 25  # objects in one page of a listing


class Server:
    """Logs each request, keeps listings short, and refuses the requests that `refuses` picks.

    It also checks the conditions of copies, which moto ignores, and makes each check one with its write.
    """

    def __init__(self):
        self._application = DomainDispatcherApplication(create_backend_app)
        self._writing = threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.refuses, self.has_opaque_tags = [], lambda method, path: False, False

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if "list-type" in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += f"&max-keys={PAGE}"
            method = "LIST"
        elif "HTTP_X_AMZ_COPY_SOURCE" in environ:
            method = "COPY"
        self.requests.append((method, path))
        if self.refuses(method, path):
            return self._refuse(environ, start_response, "403 Forbidden", "AccessDenied")
        with self._writing:
            if method in ("PUT", "COPY", "DELETE") and not self._meets_conditions(environ):
                return self._refuse(environ, start_response, "412 Precondition Failed", "PreconditionFailed")
            return self._answer(environ, start_response)

    def _answer(self, environ, start_response):
        return (self._with_opaque_tags if self.has_opaque_tags else self._application)(
            environ, start_response
        )

    def _refuse(self, environ, start_response, status, code):
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>Refused by the test</Message></Error>".encode()]

    def _meets_conditions(self, environ):
        def tag(path):
            client, headers = Client(self._answer), {"Authorization": environ["HTTP_AUTHORIZATION"]}
            answer = client.head(path, base_url=f"http://{environ['HTTP_HOST']}", headers=headers)
            return answer.headers["ETag"] if answer.status_code == 200 else None

        path, source = environ["RAW_URI"].partition("?")[0], environ.get("HTTP_X_AMZ_COPY_SOURCE")
        expected = {path: environ.pop("HTTP_IF_MATCH")} if "HTTP_IF_MATCH" in environ else {}
        expected |= {path: None} if "HTTP_IF_NONE_MATCH" in environ else {}
        expected |= {f"/{source}": environ.pop("HTTP_X_AMZ_COPY_SOURCE_IF_MATCH")} if source else {}
        return all(tag(path) == wanted for path, wanted in expected.items())

    def _with_opaque_tags(self, environ, start_response):
        """As under KMS, an ETag follows the content but is not its MD5."""
        swap = str.maketrans("0123456789", "1234567890")

        def start(status, headers):
            start_response(status, [(k, v.translate(swap) if k.lower() == "etag" else v) for k, v in headers])

        body = b"".join(self._application(environ, start))
        return [re.sub(rb"(?<=<ETag>)[^<]*", lambda tag: tag[0].decode().translate(swap).encode(), body)]

    def count(self, method):
        return sum(kind == method for kind, _ in self.requests)


@pytest.fixture(scope="module")
def running():
    application = Server()
    http = make_server("127.0.0.1", 0, application, threaded=True)
    thread = threading.Thread(target=http.serve_forever, args=(0.01,))
    thread.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{http.port}")
        # Making a client takes as long as twenty requests.
        connect = functools.cache(lambda pid, connect=bucket._connect: connect())
        patch.setattr(bucket, "_connect", lambda: connect(os.getpid()))
        yield application, boto3.client("s3")
    http.shutdown()
    thread.join()


@pytest.fixture
def server(running):
    running[0].reset()
    return running[0]


class Place:
    def __init__(self, client):
        self.client, self.bucket = client, uuid.uuid4().hex
        self.url = f"s3://{self.bucket}/runs/a b"
        client.create_bucket(Bucket=self.bucket)

    def at(self, name):
        return {"Bucket": self.bucket, "Key": f"runs/a b/{name}"}

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return {
            entry["Key"].removeprefix("runs/a b/") for page in pages for entry in page.get("Contents", [])
        }

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.client.put_object(**self.at(path.relative_to(folder).as_posix()), Body=path.read_bytes())


@pytest.fixture
def s3(running, server):
    return Place(running[1])


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 16)
    return tmp_path / "source"


def test_a_preempted_job_resumes_on_another_node(source, s3, server, tmp_path):
    with new_store(source, capacity=16) as buffer:
        play(buffer, 10)
        buffer.checkpoint("ten")
        mmreplay.sync(source, s3.url)
        play(buffer, 22)
        mmreplay.sync(source, s3.url)
        expected = contents(source)
    mmreplay.sync(s3.url, tmp_path / "node")
    assert contents(tmp_path / "node") == contents(s3.url) == expected
    assert mmreplay.verify(tmp_path / "node")["ok"]
    with new_store(tmp_path / "node", capacity=16) as buffer:
        buffer.restore("ten")
        play(buffer, 5, salt=3)
    mmreplay.sync(tmp_path / "node", s3.url)
    assert contents(s3.url) == contents(tmp_path / "node")
    assert server.count("LIST") > 6, "the listings were not paged"


def test_only_changed_files_travel_and_evicted_ones_go(source, s3, server, tmp_path):
    with new_store(source, capacity=96) as buffer:
        play(buffer, 96)
    first = mmreplay.sync(source, s3.url)
    mmreplay.sync(s3.url, tmp_path / "back")
    s3.client.put_object(**s3.at("model.pt"), Body=b"mine")
    server.requests.clear()
    assert mmreplay.sync(source, s3.url)["files_sent"] == 0
    assert server.count("PUT") == server.count("COPY") == server.count("DELETE") == 0
    with new_store(source, capacity=96) as buffer:
        play(buffer, 16)
        buffer.checkpoint("linked")
    second = mmreplay.sync(source, s3.url)
    assert server.count("PUT") == second["files_sent"] + 2  # the index, before and after tidying
    assert second["files_sent"] < first["files_sent"] * 0.6
    assert "0/reward/c.0" not in s3.names() and "model.pt" in s3.names()
    assert not [name for name in s3.names() if "staged" in name]
    assert mmreplay.sync(s3.url, tmp_path / "back")["files_sent"] <= second["files_sent"]
    assert contents(tmp_path / "back") == contents(source)


def test_a_mirror_of_the_first_release_is_read_and_synced(s3, tmp_path):
    def check(location, count, **options):
        steps = [samples.step(samples.STACK, number) for number in range(count)]
        with mmreplay.open(location, **options) as buffer:
            batch = buffer.get(buffer.ids())
            assert buffer.priorities([2, 3]).tolist() == [1, 1 if options else 9.5]
        for position, key in enumerate(["obs", "action", "reward", "next_obs", "terminated", "truncated"]):
            np.testing.assert_array_equal(batch[key], [step[position] for step in steps])

    # Its newer files are still staged, so without the index it would hold only ten steps.
    s3.upload(samples.unpack("mirror", tmp_path))
    mmreplay.sync(s3.url, node := tmp_path / "node")
    for location in (s3.url, node):
        check(location, 30)
        check(location, 10, checkpoint="ten")
    with mmreplay.open(node, "a") as buffer:
        buffer.add(*samples.step(samples.STACK, 30))
    mmreplay.sync(node, s3.url)
    check(s3.url, 31)
    assert not [name for name in s3.names() if "staged" in name]


def test_a_mirror_without_a_history_is_compared_with_its_source(source, s3, tmp_path):
    go_on(source, 5, checkpoint="five")
    mmreplay.sync(source, node := tmp_path / "node")
    go_on(source, 20)
    go_on(node, 25, salt=1)
    mmreplay.sync(source, s3.url)
    index = json.load(s3.client.get_object(**s3.at("journal/mirror.json"))["Body"])
    released = {key: index[key] for key in ("format", "store", "restores", "files")}
    s3.client.put_object(**s3.at("journal/mirror.json"), Body=json.dumps(released).encode())
    (source / "journal/history.json").unlink()
    with pytest.raises(FileExistsError, match="other steps"):
        mmreplay.sync(node, s3.url)
    for copy in (node, source):
        go_on(copy, 2, salt=2, restore="five")
    with pytest.raises(FileExistsError, match="20 steps that are newer"):
        mmreplay.sync(node, s3.url)
    mmreplay.sync(source, s3.url)
    assert contents(s3.url) == contents(source)


def test_stock_zarr_reads_the_mirror(source, s3):
    for _ in range(2):
        with new_store(source) as buffer:
            play(buffer, 9)
        mmreplay.compact(source)
        mmreplay.sync(source, s3.url)
    root = zarr.open_group(s3.url, mode="r", storage_options={"skip_instance_cache": True})
    rewards = root[root.attrs["mmreplay"]["partitions"][0]]["reward"]
    assert rewards[: rewards.attrs["end"]].tolist() == list(range(18))


@pytest.mark.parametrize("kind", ["first", "later", "restored"])
def test_an_upload_that_breaks_off_anywhere_leaves_the_old_mirror_or_the_new(source, s3, server, kind):
    with new_store(source, capacity=8) as buffer:
        play(buffer, 3)
        if kind == "restored":
            buffer.checkpoint("three")
        play(buffer, 3)
        if kind != "first":
            mmreplay.sync(source, s3.url)
        old = None if kind == "first" else contents(source)
        if kind == "restored":
            buffer.restore("three")
            buffer.delete_checkpoint("three")
        play(buffer, 7 if kind == "restored" else 20, salt=5)
    new, seen = contents(source), []
    for attempt in itertools.count():  # each gets a little further, as the same files are not sent again
        writes = itertools.count()
        server.refuses = lambda method, _, writes=writes: (
            method in ("PUT", "COPY", "DELETE") and next(writes) >= 13
        )
        with contextlib.suppress(PermissionError):
            mmreplay.sync(source, s3.url)
            break
        try:
            seen.append(contents(s3.url))
        except FileNotFoundError:
            seen.append(None)
        assert seen[-1] in (old, new) and attempt < 50
    assert old in seen and seen == sorted(seen, key=lambda state: state == new)
    assert contents(s3.url) == new


def test_a_killed_upload_leaves_the_old_mirror(source, s3, server):
    with new_store(source) as buffer:
        play(buffer, 20)
        mmreplay.sync(source, s3.url)
        old = contents(source)
        play(buffer, 20)
    command, puts = [sys.executable, "-m", "mmreplay_cli", "sync", source, s3.url], itertools.count()
    with subprocess.Popen(command) as process:
        server.refuses = lambda method, _: (
            method == "PUT" and next(puts) == 12 and process.send_signal(signal.SIGKILL)
        )
    assert process.returncode == -signal.SIGKILL
    assert contents(s3.url) == old
    mmreplay.sync(source, s3.url)
    assert contents(s3.url) == contents(source)


def test_a_download_that_breaks_off_is_no_store_and_goes_on_where_it_was(source, s3, server, tmp_path):
    with new_store(source) as buffer:
        play(buffer, 40)
    whole = mmreplay.sync(source, s3.url)
    server.refuses = lambda method, path: path.endswith("steps/c.2.0")
    with pytest.raises(PermissionError, match="steps/c.2.0"):
        mmreplay.sync(s3.url, tmp_path / "back")
    with pytest.raises(FileNotFoundError, match="has no zarr.json"):
        mmreplay.open(tmp_path / "back")
    server.refuses = lambda method, path: False
    assert mmreplay.sync(s3.url, tmp_path / "back")["files_sent"] < whole["files_sent"] / 2
    assert contents(tmp_path / "back") == contents(source)


@pytest.mark.parametrize("harm", ["missing", "changed", "changed under KMS"])
def test_a_missing_or_changed_object_is_an_error_that_names_it(source, s3, server, tmp_path, harm):
    server.has_opaque_tags = "KMS" in harm
    with new_store(source) as buffer:
        play(buffer, 24)
    mmreplay.sync(source, s3.url)
    if harm == "missing":
        s3.client.delete_object(**s3.at("0/reward/c.1"))
    else:
        s3.client.put_object(**s3.at("0/reward/c.1"), Body=bytes((source / "0/reward/c.1").stat().st_size))
    with mmreplay.open(s3.url) as buffer:
        assert buffer.get(3)["reward"] == 3
        with pytest.raises(mmreplay.CorruptError, match="reward/c.1 is missing or damaged"):
            buffer.get(20)
    with pytest.raises(mmreplay.CorruptError, match="reward/c.1"):
        mmreplay.sync(s3.url, tmp_path / "back")
    if server.has_opaque_tags:
        assert mmreplay.sync(source, s3.url)["files_sent"] == 0
        mmreplay.sync(source, s3.url, force=True)
    else:
        assert mmreplay.sync(source, s3.url)["files_sent"] == 1
    assert contents(s3.url) == contents(source)


def test_opening_fetches_no_chunk_and_the_cache_stays_within_its_bound(
    tmp_path, s3, server, atari_play, monkeypatch
):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 128)
    observation_space, action_space, steps = atari_play
    with mmreplay.create(tmp_path / "atari", observation_space, action_space) as buffer:
        for step in steps:
            buffer.add(*step)
    size = mmreplay.sync(tmp_path / "atari", s3.url)["bytes"]
    server.requests.clear()
    with mmreplay.open(s3.url, cache_bytes=size // 3) as buffer:
        assert not [path for _, path in server.requests if "/c." in path]
        for number in [*range(0, 600, 67)] * 2:
            np.testing.assert_array_equal(buffer.get(number)["next_obs"], steps[number][3])
            assert (
                sum(held.size for held in buffer._engine.reader.view.mapper.table.held.values()) <= size // 3
            )
        folder = buffer._engine.root
        assert not list(folder.rglob("c.*"))
    assert not folder.exists()
    with mmreplay.open(s3.url, cache_bytes=0) as buffer:
        batch = buffer.sample(12)
        np.testing.assert_array_equal(batch["obs"], [steps[number][0] for number in batch["id"]])
    with mmreplay.open(s3.url) as buffer:
        buffer.get(buffer.ids())
        server.requests.clear()
        buffer.sample(64)
        assert not server.requests


def first_reward(buffer):
    return float(buffer.get(17)["reward"])


def test_checkpoints_inspect_pickles_and_forks(source, s3, tmp_path):
    with new_store(source) as buffer:
        play(buffer, 20)
        buffer.checkpoint("twenty")
        play(buffer, 5)
    mmreplay.sync(source, s3.url)
    remote, local = mmreplay.inspect(s3.url), mmreplay.inspect(source)
    assert remote["path"] == s3.url and remote["bytes"]["columns"] == local["bytes"]["columns"]
    assert remote | {"path": 0, "bytes": 0} == local | {"path": 0, "bytes": 0}
    assert contents(s3.url, checkpoint="twenty") == contents(source, checkpoint="twenty")
    with pytest.raises(FileNotFoundError, match="no checkpoint 'x'"):
        mmreplay.open(s3.url, checkpoint="x")
    with mmreplay.open(s3.url, checkpoint="twenty") as buffer:
        assert len(pickle.loads(pickle.dumps(buffer))) == 20
        with pytest.raises(PermissionError):
            buffer.clear()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(first_reward(buffer) != 17)
        )
        child.start()
        child.join()
        assert child.exitcode == 0 and first_reward(buffer) == 17
    name = "journal/checkpoints/twenty/0/reward/c.1"
    mmreplay.sync(buffer.path, tmp_path / "twenty")
    assert contents(tmp_path / "twenty") == contents(source, checkpoint="twenty")
    s3.client.put_object(**s3.at(name), Body=bytes((source / name).stat().st_size))
    with pytest.raises(mmreplay.CorruptError, match=f"{s3.url}/{name} is missing or damaged"):
        mmreplay.sync(buffer.path, tmp_path / "harmed")


def test_export_and_copy_read_from_s3(source, s3, tmp_path):
    with new_store(source) as buffer:
        play(buffer, 14)
    mmreplay.sync(source, s3.url)
    for name, origin in (("near", source), ("far", s3.url)):
        mmreplay.copy(origin, tmp_path / name)
        mmreplay.export(origin, tmp_path / f"{name}.npz", format="npz")
    assert contents(tmp_path / "far") == contents(tmp_path / "near")
    with np.load(tmp_path / "far.npz") as far, np.load(tmp_path / "near.npz") as near:
        np.testing.assert_equal(dict(far), dict(near))


def test_a_copy_that_went_its_own_way_does_not_replace_the_mirror(source, s3, tmp_path):
    go_on(source, 4, checkpoint="start")
    mmreplay.sync(source, s3.url)
    mmreplay.sync(s3.url, node := tmp_path / "node")
    go_on(node, 0, checkpoint="later")
    mmreplay.sync(node, s3.url)
    with pytest.raises(FileExistsError, match="a checkpoint 'later' that was never in"):
        mmreplay.sync(source, s3.url)
    go_on(node, 5, salt=1)
    mmreplay.sync(node, s3.url)
    for restore, cause in ((None, "other steps under the same ids"), ("start", "5 steps that are newer")):
        go_on(source, 6, salt=2, restore=restore)
        for ends in ((source, s3.url), (s3.url, source)):
            with pytest.raises(FileExistsError, match=cause if ends[0] == source else "steps|1 step"):
                mmreplay.sync(*ends)
    assert contents(s3.url) == contents(node)
    mmreplay.sync(source, s3.url, force=True)
    assert contents(s3.url) == contents(source)


def test_damage_travels_neither_to_a_bucket_nor_from_one(source, s3, tmp_path):
    go_on(source, 5)
    for good in (s3.url, tmp_path / "back"):
        mmreplay.sync(source, good)
    kept = contents(source)
    go_on(source, 20)
    flip(source / "0/reward/c.0", 2)
    uploaded = Place(s3.client)
    uploaded.upload(source)
    for origin, good in ((source, s3.url), (uploaded.url, s3.url), (uploaded.url, tmp_path / "back")):
        with pytest.raises(mmreplay.CorruptError, match=f"{origin}/0/reward/c.0 fails its checksums"):
            mmreplay.sync(origin, good, force=True)
        assert contents(good) == kept


# The kind of request that the first sync is frozen in, and the end of its path.
STALLS = [
    ("PUT", "steps/c.1.0"),
    ("PUT", "mirror.json"),
    ("COPY", "reward/c.0"),
    ("COPY", "notes"),
    ("DELETE", "gone/0/reward/c.0"),
    ("DELETE", "-2"),
]


@pytest.mark.parametrize("stall", STALLS, ids=" ".join)
def test_a_request_that_arrives_after_a_whole_other_sync_harms_nothing(source, s3, server, tmp_path, stall):
    """The other sync brings back just what the first replaces and deletes, or has files of the same names."""
    go_on(source, 3, checkpoint="gone")
    mmreplay.sync(source, s3.url)
    mmreplay.sync(source, node := tmp_path / "node")
    if stall[0] == "PUT":
        go_on(node, 20, salt=1)
    go_on(source, 20)
    with mmreplay.open(source, "a") as buffer:
        buffer.delete_checkpoint("gone")
    first, has_overtaken = threading.Lock(), threading.Event()

    def overtake(method, path):
        if method == stall[0] and path.endswith(stall[1]) and first.acquire(blocking=False):
            patch.undo()
            mmreplay.sync(node, s3.url, force=True)
            has_overtaken.set()

    server.refuses = overtake
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(mmreplay.LockedError):
        patch.setattr("mmreplay.mirrors.syncing._TRIES", 1)
        patch.setattr("mmreplay.mirrors.transfer._THREADS", 1)  # so that one frozen request stops all of it
        mmreplay.sync(source, s3.url)
    # On a busy machine the frozen request times out, and the first sync goes on without it.
    assert first.locked() and has_overtaken.wait(200)
    mmreplay.sync(s3.url, back := tmp_path / "back")
    assert contents(back) == contents(node)
    assert contents(back, checkpoint="gone") == contents(node, checkpoint="gone")
    mmreplay.sync(node, s3.url)
    assert not [name for name in s3.names() if "staged" in name]


@pytest.mark.parametrize("has_opaque_tags", [False, True])
def test_a_reader_notices_that_another_tool_has_replaced_an_object(source, s3, server, has_opaque_tags):
    server.has_opaque_tags = has_opaque_tags
    with new_store(source) as buffer:
        play(buffer, 20)
    s3.upload(source)
    with mmreplay.open(s3.url) as reader:
        s3.client.put_object(**s3.at("0/reward/c.1"), Body=bytes((source / "0/reward/c.1").stat().st_size))
        assert reader.get(2)["reward"] == 2
        with pytest.raises(OSError, match="open it again"):
            reader.get(18)


def test_a_reader_never_mixes_two_states_of_a_mirror(source, s3):
    with new_store(source) as buffer:
        play(buffer, 20)
        mmreplay.sync(source, s3.url)
        reader = mmreplay.open(s3.url)
        play(buffer, 5)
        mmreplay.sync(source, s3.url)
    assert reader.get(2, fields=["reward"])["reward"] == 2
    with pytest.raises(OSError, match="open it again"):
        reader.get(18)


def test_a_closed_store_that_another_tool_uploaded_opens(source, s3, tmp_path):
    with new_store(source) as buffer:
        play(buffer, 5)
        buffer.checkpoint("five")
    mmreplay.compact(source)
    s3.upload(source)
    assert contents(s3.url) == contents(s3.url, checkpoint="five") == contents(source)
    mmreplay.sync(s3.url, tmp_path / "back")
    mmreplay.sync(s3.url, f"{s3.url}2")
    assert contents(tmp_path / "back") == contents(f"{s3.url}2") == contents(source)
    with new_store(source) as buffer:
        play(buffer, 5)
    mmreplay.sync(source, s3.url)
    assert contents(s3.url) == contents(source)


def test_what_cannot_be_read_or_replaced_is_refused_with_the_cause(source, s3, tmp_path):
    with pytest.raises(FileNotFoundError, match="has no zarr.json"):
        mmreplay.open(s3.url)
    with pytest.raises(FileNotFoundError):
        mmreplay.open("s3://no-such-bucket/run")
    s3.client.put_object(**s3.at("thesis.tex"), Body=b"mine")
    with new_store(source) as buffer:
        play(buffer, 5)
        with pytest.raises(FileExistsError, match="neither empty nor a store"):
            mmreplay.sync(source, s3.url)
        s3.upload(source)
    with pytest.raises(mmreplay.SchemaError, match=f"{s3.url} is a copy of a store that was open"):
        mmreplay.open(s3.url)
    new_store(tmp_path / "other").close()
    with pytest.raises(FileExistsError, match="another store"):
        mmreplay.sync(tmp_path / "other", s3.url, force=True)


@pytest.mark.parametrize("entry", [{"../../evil": "../../evil"}, {"0/reward/c.0": "../other/c.0"}])
def test_an_index_cannot_name_files_outside_its_store(source, s3, tmp_path, entry):
    with new_store(source) as buffer:
        play(buffer, 5)
    mmreplay.sync(source, s3.url)
    index = json.load(s3.client.get_object(**s3.at("journal/mirror.json"))["Body"])
    index["files"] |= {name: [key, 1, "0", ""] for name, key in entry.items()}
    s3.client.put_object(**s3.at("journal/mirror.json"), Body=json.dumps(index).encode())
    with pytest.raises(mmreplay.CorruptError, match="mirror.json is damaged"):
        mmreplay.sync(s3.url, tmp_path / "back")
