"""Payloads in files: paths and URLs, compression, archives and saved modules."""
