"""What differs by target: the instructions of one step of the key loop, and the tile sizes."""
