"""The `everlite` command. It uses only the public API of the two other packages, and `everlite.common`."""
