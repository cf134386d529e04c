"""Checkpoint formats. Each only yields a table of tensors."""
