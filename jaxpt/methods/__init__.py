"""The pre-training methods. Each is imported only when a config names it."""
