"""Atomic writes, locks, change detection and overwrite protection."""
