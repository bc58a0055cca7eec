"""The built-in reducers, one file for each family. `builtin` is their registry."""
