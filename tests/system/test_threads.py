"""A process uses the cores that it may have, and no more than its user allows."""

import signal
import threading
import time

import pytest

import mmreplay
from mmreplay.system import threads


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "300000 100000\n"}, [3]),
        (
            "4:cpu,cpuacct:/job\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [1],
        ),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_the_quota_of_a_container_is_found(tmp_path, groups, files, quotas):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert threads._quotas(tmp_path) == quotas


def test_one_setting_limits_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    for setting, most in {"": 8, "1": 1, " 3 ": 3, "99": 8}.items():
        monkeypatch.setenv("MMREPLAY_THREADS", setting)
        assert threads.most_threads() == most
    for setting in ("0", "-1", "all", "1.5"):
        monkeypatch.setenv("MMREPLAY_THREADS", setting)
        with pytest.raises(mmreplay.SchemaError, match="MMREPLAY_THREADS"):
            threads.most_threads()


def beside_a_worker(own, workers):
    """Shares out two jobs, so that the caller does `own` while another thread does `workers`."""
    both, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def work(_):
        both.wait()
        (own if threading.current_thread() is caller else workers)()

    threads.share_out(work, range(2), 2)


def test_ctrl_c_waits_for_the_jobs_that_have_begun():
    ended = []

    def interrupt():
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.1)
        ended.append(True)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            beside_a_worker(lambda: None, interrupt)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended


def test_a_failed_job_does_not_hide_ctrl_c():
    def interrupted():
        time.sleep(0.1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        beside_a_worker(interrupted, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        beside_a_worker(lambda: None, lambda: 1 / 0)
