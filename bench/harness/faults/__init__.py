"""Kills and freezes workers, and measures what follows."""
