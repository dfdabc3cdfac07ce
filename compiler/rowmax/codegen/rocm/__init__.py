"""AMD GPUs: MFMA on CDNA and WMMA on RDNA."""
