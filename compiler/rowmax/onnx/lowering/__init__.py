"""From a fused graph to one module: our kernels for the nodes that have one, IREE's importer for the rest."""
