"""One module for each command: `USAGE`, `define(flags)` and `run(flags, arguments)`."""
