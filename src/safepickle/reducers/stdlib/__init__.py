"""The standard library's types."""
