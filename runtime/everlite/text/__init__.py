"""Tokenizers, chat templates and sampling. The exporter shares them; their names are not part of the public API."""
