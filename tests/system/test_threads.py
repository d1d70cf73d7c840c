"""A process uses the cores that it may have, and no more than its user allows."""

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
