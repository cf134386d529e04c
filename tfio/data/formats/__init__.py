"""Dataset formats. Each only turns a file into Arrow record batches."""
