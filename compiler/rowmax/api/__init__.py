"""The public functions. They check arguments, find the kernel and call it."""
