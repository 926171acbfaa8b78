# Read only by tools/offline_bazel.py, which supplies the repositories. MODULE.bazel has the real ones.
