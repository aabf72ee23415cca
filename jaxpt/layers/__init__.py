"""Neural network layers that the methods share."""
