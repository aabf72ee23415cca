"""Many runs as one study: sweeps, tables, and reports on them."""
