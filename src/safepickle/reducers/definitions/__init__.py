"""Functions, classes and modules that go by value."""
