"""Payloads in files: paths and URLs."""
