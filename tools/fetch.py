"""Fetches Debian packages and wheels into a cache folder, without installing anything on the host."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everlite-tools"

# The app calls C functions that this library may export only by accident, so the exact files are pinned.
_LITERT_LM = "litert-lm-api==0.18.1"
_HASHES = {
    "android_23_arm64_v8a": "95826534a48f79a8fbcc6b47838d1a85cbfdebe7f1c7939d98780167a74fb1de",
    "android_23_x86_64": "1c7940aedcad3ea1946016bf4c457cc438bd9ebe508f52705174568ab1cd0338",
    "manylinux_2_27_aarch64": "9c0e02bf7596693d9adbf6bfbb1bf08ae60c61abf9fa22dff19e5afe6af276f2",
    "manylinux_2_27_x86_64": "b2fe9b9a87afe991a7b0d29615b0bfc3d41c7a0ac28e9c54436676482bca2e5b",
}


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Shows a command's output only if it fails."""
    try:
        done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed; tools/packages.txt lists Debian's packages")
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command)):.500}")
    return done.stdout


def cached(name: str, recipe: object, fill: Callable[[Path], object]) -> Path:
    """A folder that is filled once for each recipe, and gets its name only when it is complete."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            fill(new)
            try:
                new.rename(folder)
            except OSError:
                if not folder.exists():  # else another process was quicker
                    raise
    return folder


def _mirror() -> str:
    chosen = os.environ.get("DEBIAN_MIRROR")
    if chosen:
        return chosen
    sources = [*Path("/etc/apt").glob("sources.list"), *sorted(Path("/etc/apt/sources.list.d").glob("*"))]
    text = "\n".join(path.read_text() for path in sources)
    match = re.search(r"^(?:deb|URIs:) .*?(\w+://\S+/debian)/?(\s|$)", text, re.MULTILINE)
    if not match:
        sys.exit("apt's sources name no Debian mirror; set DEBIAN_MIRROR to one")
    return match[1]


def unpack_debs(folder: Path, suite: str, architecture: str, packages: Sequence[str], dependencies: bool) -> None:
    """apt runs with state folders of its own, and checks the archive's signature as usual."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        for name in ("lists/partial", "archives/partial", "none"):
            (state / name).mkdir(parents=True)
        (state / "status").touch()
        keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (state / "sources.list").write_text(f"deb [signed-by={keys}] {_mirror()} {suite} main\n")
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Acquire::Languages": "none",
            "Debug::NoLocking": "true",
            "Dir::Cache": state,
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "none",
        }
        apt = ["apt-get", "-qy", *(f"-o{key}={value}" for key, value in settings.items())]
        run(*apt, "update", "--error-on=any")
        action = ["install", "--download-only", "--no-install-recommends"] if dependencies else ["download"]
        run(*apt, *action, *packages, cwd=state / "archives")
        for package in sorted(state.glob("archives/*.deb")):
            run("dpkg-deb", "-x", package, folder)
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        if target.is_absolute():  # it would lead to the host's file
            link.unlink()
            link.symlink_to(os.path.relpath(folder / target.relative_to("/"), link.parent))


def pip(command: str, platforms: Sequence[str], *arguments: str | Path) -> None:
    """With wheels for another machine."""
    foreign = ["--only-binary=:all:", "--python-version=3.11", *(f"--platform={name}" for name in platforms)]
    run(sys.executable, "-m", "pip", command, "-q", *foreign, *arguments)


def litert_library(platform: str) -> Path:
    """LiteRT and the tokenizers, in one library from LiteRT-LM's own wheel."""

    def fill(folder: Path) -> None:
        pip("download", [platform], "--no-deps", "-d", folder, _LITERT_LM)
        (wheel,) = folder.glob("*.whl")
        found = hashlib.sha256(wheel.read_bytes()).hexdigest()
        if found != _HASHES[platform]:
            sys.exit(f"{wheel.name} has the SHA-256 {found}, and should have {_HASHES[platform]}")
        with zipfile.ZipFile(wheel) as archive, (folder / "liblitert-lm.so").open("wb") as library:
            shutil.copyfileobj(archive.open("litert_lm/liblitert-lm.so"), library)
        wheel.unlink()

    return cached(platform, _HASHES[platform], fill) / "liblitert-lm.so"
