"""Runs the notebooks and saves their outputs, and takes the README's picture, which needs Chromium.

Name notebooks, or `picture`, to do only those.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent
CHROMIUM = """chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --hide-scrollbars --window-size=1120,1156""".split()


def run(path, folder):
    """The notebook after a run in this Python, with all that it writes in `folder / "work"`."""
    work, kernel = folder / "work", folder / "kernels" / "python3"
    work.mkdir()
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "--ip=127.0.0.1", "-f", "{connection_file}"]
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    settings = {"TMPDIR": str(work), "PYTHONPATH": paths, "IPYTHONDIR": str(folder / "ipython")}
    spec = {"argv": command, "language": "python", "display_name": "Python 3", "env": settings}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, kernel_name="python3", timeout=240, record_timing=False)
    # The user's own kernel of that name could be another Python.
    client.create_kernel_manager().kernel_spec_manager.kernel_dirs = [str(kernel.parent)]
    return client.execute(cwd=work)


def save(path, folder):
    text = nbformat.writes(run(path, folder))
    path.write_text(re.sub(re.escape(str(folder / "work")) + r"/\w+", "runs", text) + "\n")


def picture(folder):
    import toy_arm
    from PIL import Image

    import mmreplay

    toy_arm.record(folder / "blocks")
    page = Path(mmreplay.report(folder / "blocks")["page"])
    page.write_text(page.read_text("utf-8").replace(str(folder), "runs"), "utf-8")
    flags = [f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'page.png'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    subprocess.run([*CHROMIUM, *flags, page.as_uri()], check=True, capture_output=True, timeout=120)
    Image.open(folder / "page.png").save(HERE.parent / "docs" / "report.webp", quality=80)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*(path.stem for path in HERE.glob("*.ipynb")), "picture"]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve()
            picture(folder) if name == "picture" else save(HERE / f"{name}.ipynb", folder)
