"""Builds a wheel for each platform into dist/, on any one of them: python tools/wheels.py [PLATFORM...]"""

import os
import subprocess
import sys
from pathlib import Path

from build_kernels import PLATFORM_VARIABLE, PLATFORMS, ROOT, chosen_platforms


def build_wheel(name: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", str(folder), str(ROOT)]
    subprocess.run(command, check=True, env=os.environ | {PLATFORM_VARIABLE: name})
    return max(folder.glob(f"everlite-*-{PLATFORMS[name].wheel_tag}.whl"), key=lambda wheel: wheel.stat().st_mtime)


if __name__ == "__main__":
    for wanted in chosen_platforms(default=list(PLATFORMS)):
        print(build_wheel(wanted, ROOT / "dist"))
