"""The parts of the unpickler. Each is imported when it is first needed."""
