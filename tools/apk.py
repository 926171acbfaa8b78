"""Builds and signs the demo's APK: with the Android SDK if ANDROID_HOME is set, and otherwise with Debian's tools."""

import os
import re
import shutil
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from bridge import SOURCES, build_libraries, jdk
from fetch import ROOT, cached, run, unpack_debs

ABIS = {"arm64-v8a": "aarch64-linux-android26", "x86_64": "x86_64-linux-android26"}
_PASSWORD = "android"  # of a debug key that is made on this machine and guards nothing


@dataclass(frozen=True)
class Tools:
    folder: Path  # of aapt, zipalign and apksigner
    classes: Path  # android.jar
    resources: Path
    dexer: list[str | Path]  # takes an output folder, then a jar
    clang: str | Path = "clang"


def _newest(sdk: Path, pattern: str) -> Path | None:
    return max(sdk.glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", str(path))], default=None)


def sdk_tools(sdk: Path) -> Tools:
    d8 = _newest(sdk, "build-tools/*/d8")
    classes = _newest(sdk, "platforms/android-*/android.jar")
    if not d8 or not classes:
        sys.exit(f"{sdk} has no build-tools or no platform; install them with sdkmanager, or unset ANDROID_HOME")
    clang = _newest(sdk, "ndk/*/toolchains/llvm/prebuilt/*/bin/clang") or "clang"
    return Tools(d8.parent, classes, classes, [d8, "--min-api", "26", "--lib", classes, "--output"], clang)


def debian_tools() -> Tools:
    """Debian 12 has no android.jar and no dexer, so those of Debian 11 are unpacked."""
    packages = ["libandroid-23-java", "dalvik-exchange"]
    old = cached("android", packages, lambda folder: unpack_debs(folder, "bullseye", "amd64", packages, False))
    classes, dx = (next(p for p in old.rglob(name) if p.exists()) for name in ("android.jar", "com.android.dx*.jar"))
    dexer: list[str | Path] = [jdk() / "bin/java", "-cp", dx, "com.android.dx.command.Main", "--dex"]
    resources = Path("/usr/share/android-framework-res/framework-res.apk")
    return Tools(Path("/usr/bin"), classes, resources, [*dexer, "--min-sdk-version=26", "--output"])


def _debug_key() -> Path:
    """It is kept, since Android updates an app only from the same key."""
    options = ["-keyalg", "RSA", "-validity", "10000", "-alias", "debug", "-dname", "CN=everlite debug"]
    keytool: list[str | Path] = [jdk() / "bin/keytool", "-genkeypair", *options, "-storepass", _PASSWORD, "-keystore"]
    return cached("key", options, lambda folder: run(*keytool, folder / "debug.p12")) / "debug.p12"


def build(output: Path) -> None:
    sdk = os.environ.get("ANDROID_HOME")
    tools = sdk_tools(Path(sdk)) if sdk else debian_tools()
    main = SOURCES / "main"
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        generated, classes, contents = (work / part for part in ("generated", "classes", "contents"))
        for folder in (generated, classes, contents):
            folder.mkdir()
        inputs: list[str | Path] = ["-M", main / "AndroidManifest.xml", "-S", main / "res", "-I", tools.resources]
        # Android 11 and later refuse a compressed table of resources.
        run(tools.folder / "aapt", "package", *inputs, "-0", "arsc", "-m", "-J", generated, "-F", work / "plain.apk")
        java = [*sorted(main.rglob("*.java")), *generated.rglob("*.java")]
        run(jdk() / "bin/javac", "-source", "8", "-target", "8", "-bootclasspath", tools.classes, "-d", classes, *java)
        run(jdk() / "bin/jar", "cf", work / "classes.jar", "-C", classes, ".")
        run(*tools.dexer, contents, work / "classes.jar")
        for abi, target in ABIS.items():
            build_libraries(contents / "lib" / abi, target, f"android_23_{abi.replace('-', '_')}", tools.clang)
        with zipfile.ZipFile(work / "plain.apk", "a") as apk:
            for file in [contents / "classes.dex", *sorted(contents.rglob("*.so"))]:
                apk.write(file, file.relative_to(contents), zipfile.ZIP_DEFLATED, 1)
        run(tools.folder / "zipalign", "4", work / "plain.apk", work / "app.apk")
        run(
            tools.folder / "apksigner", "sign", "--ks", _debug_key(), "--ks-pass", f"pass:{_PASSWORD}", work / "app.apk"
        )
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(work / "app.apk", output)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "dist/everlite-demo.apk"
    build(path)
    print(path)
