"""Facts about modules and code. Nothing here knows of dumps."""
