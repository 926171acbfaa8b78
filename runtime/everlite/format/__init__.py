"""Bundles and saved sessions: the contract between the exporter and the runtime. docs/bundles.md describes it."""
