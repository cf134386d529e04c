"""The dataset pipeline and its formats."""
