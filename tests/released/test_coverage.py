"""All that a store can name is in some frozen sample, and the second release's calls are still accepted."""

import hashlib
import json
import tarfile
from pathlib import Path

from project.test_surface import LISTED, ROOT, breaks
from release_2_samples import EXPORTS

from mmreplay.formats.exporting import FORMATS
from mmreplay.layout.columns import known_features

HERE = Path(__file__).parent
SURFACE = HERE / "release-2/surface.txt"  # which never changes
# The second release's arguments that changed, each with the words in which the changelog explains it.
BREAKS = {}


def manifests(archive):
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and member.name == "store/zarr.json":
                yield json.load(tar.extractfile(member))["attributes"]["mmreplay"]
                return


def test_every_feature_is_used_by_a_frozen_store():
    """For a new feature, add an archive and a test of its values. Never make an old one again."""
    missing = known_features()
    for archive in sorted(HERE.glob("*/*.tar.xz")):
        for manifest in manifests(archive) if missing else ():
            missing -= set(manifest["features"])
    assert missing == set()


def test_every_format_of_export_is_frozen():
    assert sorted(EXPORTS) == sorted(FORMATS)


def test_every_call_of_the_second_release_is_accepted_or_explained_in_the_changelog():
    """tests/project/test_surface.py holds the code to `LISTED`."""
    digest = hashlib.sha256(SURFACE.read_text().encode()).hexdigest()
    assert digest == "122adc250455f7cbd67df51b55713a409d189c196e1ec224458f7b51810e0247"
    assert sorted(breaks(SURFACE.read_text(), LISTED.read_text())) == sorted(BREAKS)
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for words in BREAKS.values() if words not in changelog] == []
