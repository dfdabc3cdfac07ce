"""Making a call again, without the work that depends only on its options and on the layout of its arrays."""
