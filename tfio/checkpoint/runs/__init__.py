"""Training runs: folders of checkpoints, in tfio's own layout or another framework's."""
