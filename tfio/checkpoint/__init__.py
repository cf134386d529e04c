"""Checkpoint readers and the checkpoint manager."""
