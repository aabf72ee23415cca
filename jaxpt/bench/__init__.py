"""`jaxpt bench`: checks that training is right on this device, and measures how fast it is."""
