"""Writing steps into mapped files."""
