"""The sum tree over priorities."""
