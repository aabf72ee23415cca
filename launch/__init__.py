"""Takes a jaxpt command to Cloud TPU. See README.md."""
