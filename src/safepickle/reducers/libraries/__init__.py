"""Reducers for third-party packages. Each file loads when its library's type is first met."""
