"""The `everlite` command. It uses only the public names of `everlite` and `everlite_export`."""
