"""NVIDIA GPUs: mma.sync, ldmatrix and cp.async."""
