"""Bazel runs a script, not pytest."""

import sys

import pytest

sys.exit(pytest.main(["-p", "no:cacheprovider", "-m", "not (oracle or device)", *sys.argv[1:]]))
