"""The parts of the unpickler. All but `readers` are imported when first needed."""
