"""Hands datasets to torch, TensorFlow and Ray. Each module is imported only when it is used."""
