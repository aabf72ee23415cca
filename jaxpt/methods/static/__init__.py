"""Methods that learn one vector per word."""
