"""Objects that the loader finds in a module, and the search for them."""
