"""Checkpoints: snapshots in a directory."""
