"""The built-in reducers, one file for each family. `catalog` says which serves which type."""
