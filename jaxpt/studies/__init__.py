"""Many runs as one study: sweeps, and reports on them."""
