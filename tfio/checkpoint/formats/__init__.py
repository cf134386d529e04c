"""Checkpoint formats. Each yields a `Table`; `detect` tells them apart."""
