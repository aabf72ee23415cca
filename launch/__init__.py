"""Takes a jaxpt command to Cloud TPU. See README.md.

This is `launch` in a clone and `jaxpt.launch` once installed, so its imports are relative.
"""

COMMAND = f"python -m {__name__}"
