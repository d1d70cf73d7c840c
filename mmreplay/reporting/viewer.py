"""Runs Rerun's own program on a store's episodes, with all that would reach another host turned off."""

import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episode
from mmreplay.errors import Error
from mmreplay.reporting.reading import Progress
from mmreplay.reporting.recording import Recorder
from mmreplay.system import drafts

_SETTINGS = '{"app": "(app_options:(check_for_updates_on_startup:false,show_notification_toasts:false))"}'


def show(buffer: BufferView, episodes: list[Episode], save: Path | None, progress: Progress) -> None:
    """Writes the file `save`, or else opens the viewer and waits until it is closed."""
    recorder = Recorder(buffer)
    with tempfile.TemporaryDirectory(prefix="mmreplay-view-") as name:
        folder = Path(name)
        if save is None:
            files = recorder.write(episodes, folder, progress)
            _rerun(folder, *files, "--new", "--bind=127.0.0.1", "--hide-welcome-screen")
        else:
            with drafts.drafting(save) as draft:
                _rerun(folder, "rrd", "merge", *recorder.write(episodes, folder, progress), "--output", draft)


def _rerun(home: Path, *arguments: str | Path) -> None:
    """It gets a new home, since in the user's it would ask for updates and call the servers that it knows."""
    data = home / "Library" / "Application Support"  # where macOS looks; Linux is told below
    (data / "rerun").mkdir(parents=True)
    (data / "rerun" / "app.ron").write_text(_SETTINGS)
    environment = {
        "XAUTHORITY": str(Path.home() / ".Xauthority"),
        **{name: value for name, value in os.environ.items() if "RERUN" not in name},
        **dict.fromkeys(("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"), str(data)),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # or Python would look for Rerun in the new home
        "CI": "true",  # its only switch for analytics that leaves the user's own choice alone
        "NO_COLOR": "1",
    }
    command = [sys.executable, "-m", "rerun_cli", *arguments]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as rerun:
        try:
            output = rerun.communicate()[0].decode(errors="replace")
        except KeyboardInterrupt:  # Ctrl-C reaches it too, and it writes to its home as it ends
            rerun.communicate()
            raise
    if rerun.returncode:
        reason = output.strip().rpartition("\n")[2]
        raise Error(f"Rerun failed: {reason:.300}. Without a screen, save a file and open it elsewhere")
