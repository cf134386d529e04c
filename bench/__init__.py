"""Benchmarks of tfio beside its peers, and the loopback store that they run on."""
