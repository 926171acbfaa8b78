import subprocess
import sys


def run_program(source, *arguments):
    """In a process of its own, for what could hang or crash. It must succeed."""
    done = subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done
