"""The typed layer over IREE's MLIR bindings, which have no type stubs. Only this package imports them."""
