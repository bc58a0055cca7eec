"""Writing a payload: the picklers, the driver that they share, and the paths to culprits."""
