"""The HTML report on a store. Internal: `mmreplay.report` leads here."""
