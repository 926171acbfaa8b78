"""Plumbing that the runtime, the exporter and the commands share. Its names are not part of the public API."""
