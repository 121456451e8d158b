"""Small data structures that the persistence kernels share."""
