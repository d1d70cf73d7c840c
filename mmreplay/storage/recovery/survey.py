"""Finds out where a partition stands: its last commit, and the steps beyond it that count."""

from dataclasses import dataclass, replace

from mmreplay.storage.format import commits, control
from mmreplay.storage.format.commits import Commit, Head
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.journal import Journal
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import live_lock_path
from mmreplay.storage.recovery import uncommitted
from mmreplay.storage.recovery.copied import newest_whole_commit
from mmreplay.system.locks import is_held


@dataclass(frozen=True)
class Standing:
    """Where a partition stands."""

    journal: Journal
    commit: Commit
    head: Head  # at or beyond the commit's
    is_live: bool  # a writer on this host keeps moving the head in the control file

    @property
    def is_tidy(self) -> bool:
        """Whether the files and their metadata show just the live steps."""
        return self.commit.closed and self.head == self.commit.head


def survey(manifest: Manifest, shared: Control, partition: int, *, checks_copies: bool = True) -> Standing:
    """Reads where a partition stands, and writes nothing.

    With `checks_copies`, a copy of an open store goes back to the last commit that it holds whole.
    """
    journal = manifest.journal("commits", partition)
    while True:
        status = journal.status()
        commit = commits.read(journal, manifest.layout)
        if commit.closed:
            return Standing(journal, commit, _within_capacity(commit.head, manifest), False)
        is_signed = shared.is_signed(manifest, partition)
        if is_signed and is_held(live_lock_path(manifest.root, partition)):
            head = control.read_head(shared.head_words(partition), manifest)
            is_live = True
        else:
            if checks_copies and is_copy(commit, journal):
                commit = newest_whole_commit(manifest, partition, journal)
            head, is_live = commit.head, False
            if commit.running_sum is not None or is_signed:  # older stores have only the signature
                head = uncommitted.whole_head(
                    manifest, partition, commit, shared.head_words(partition).copy()
                )
        # A writer that took over meanwhile may have committed the steps, and moved the head words on.
        if head != commit.head or is_live or journal.status() == status:
            return Standing(journal, commit, _within_capacity(head, manifest), is_live)


def _within_capacity(head: Head, manifest: Manifest) -> Head:
    """A smaller capacity counts from when the manifest has it, before any commit does."""
    return replace(head, first=max(head.first, head.end - (manifest.settings.partition_capacity or head.end)))


def is_copy(commit: Commit, journal: Journal) -> bool:
    """Whether the commit was made in another folder than the one that it lies in now."""
    return commit.home != journal.path.parent.stat().st_ino
