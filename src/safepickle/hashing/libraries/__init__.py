"""Describers for third-party packages: their values, without their layout or caches."""
