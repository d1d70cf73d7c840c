"""The `mmreplay` command. This folder installs as `mmreplay_cli` and uses only the public API."""
