"""Ways to make the disk fail: a spoiled system call, or a small file system of the test's own."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

CHANGES = ("pwrite", "fsync", "replace", "link", "mkdir", "unlink", "rmdir")
CALLS = tuple(name for name in ("open", "posix_fallocate", *CHANGES) if hasattr(os, name))


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


class Saboteur:
    """Inside `with`, lists the system calls that `counts` accepts, and spoils the one of that `number`."""

    def __init__(self, fault, number, *, persists=False, counts=lambda name: True):
        self.calls, self.struck, self.unrepeatable = [], [], []
        self.fault, self._number, self._persists, self._counts = fault, number, persists, counts
        self._patch, self._guard = pytest.MonkeyPatch(), threading.Lock()

    def __enter__(self):
        for name in CALLS:
            self._patch.setattr(os, name, self._wrapped(name, getattr(os, name)))
        return self

    def __exit__(self, *_):
        self._patch.undo()

    def _wrapped(self, name, real):
        def call(*arguments, **options):
            is_spared = {"short": name != "pwrite", "interrupt": not on_main_thread()}.get(self.fault)
            with self._guard:
                if counts := not is_spared and self._counts(name):
                    self.calls.append(name)
                is_first = counts and len(self.calls) - 1 == self._number
                if strikes := is_first or (self._persists and self.struck and not is_spared):
                    self.struck.append(name)
                    # What a background thread had no room for is simply done again.
                    if self.fault != "ENOSPC" or name == "fsync" or on_main_thread():
                        self.unrepeatable.append(name)
            if not strikes:
                return real(*arguments, **options)
            if name == "pwrite":
                descriptor, data, offset = arguments
                written = real(descriptor, data[: (len(data) + 1) // 2 * is_first], offset)
                if self.fault == "short":
                    return written
            elif self.fault == "interrupt" and name != "open" and self._number % 2:
                with contextlib.suppress(OSError):
                    real(*arguments, **options)  # a signal is as likely to be noticed after the call
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "interrupt":
                raise KeyboardInterrupt
            code = getattr(errno, self.fault)
            raise OSError(code, os.strerror(code))

        return call

    def must_be_reported(self):
        """One short write is simply continued, and a file that was made ahead of need is made again."""
        if self.fault == "short":
            return len(self.struck) > 1
        return any(self.fault == "interrupt" or name in CHANGES for name in self.unrepeatable)


def run_with_mounts(commands, function, *paths):
    """Calls a function in a process with mounts of its own, which vanish with it. The paths are $1, $2."""
    if not shutil.which("unshare"):
        pytest.skip("there is no `unshare`")
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-ec"]
    trial = subprocess.run([*unshare, commands, "sh", *paths], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"private mounts are not allowed here: {trial.stderr.strip()}")
    call = f"import sys, {function.__module__} as tests; tests.{function.__name__}(*sys.argv[1:])"
    command = [*unshare, f'{commands}; exec "$0" -c "{call}" "$@"', sys.executable, *paths]
    done = subprocess.run(
        command,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
