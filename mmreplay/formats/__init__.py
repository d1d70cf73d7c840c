"""Other projects' dataset formats. Internal: `mmreplay.import_dataset` and `mmreplay.export` lead here."""
