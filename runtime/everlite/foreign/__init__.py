"""Makes bundles of the files of other exporters. Its names are not part of the public API."""
