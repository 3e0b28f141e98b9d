"""Snapshots: copies of the state in the workers' memory."""
