"""What `mmreplay.plot`, `mmreplay.report` and the table in Jupyter are made of."""
