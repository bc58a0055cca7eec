"""The zip archives that `save` writes."""
