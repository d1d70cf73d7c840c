"""Logs with a row for each step, in CSV or Parquet."""
