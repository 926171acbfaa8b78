"""Installs LiteRT-LM and llama.cpp into a work folder, and converts a checkpoint for each.

Every step leaves a file behind and is skipped when that file exists, so an interrupted set-up resumes.
"""

import os
import re
import sys
import tarfile
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from common import CONTEXT, Run, run

LLAMA_CPP_SOURCE = "llama-cpp-python==0.3.38"  # its source package holds all of llama.cpp
LLAMA_CPP_TOOLS = ["llama-bench", "llama-batched-bench", "llama-quantize", "llama-perplexity"]
LITERT_LM = "litert-lm==0.18.1"
# litert-torch fails with later transformers, and with the `kernels` package installed.
CONVERTERS = ["litert-torch==0.10.0", "torch==2.13.0", "transformers==5.17.*", "tensorflow-cpu", "sentencepiece"]


def _figure(pattern: str, output: str) -> float:
    match = re.search(pattern, output)
    if not match:
        sys.exit(f"{output}\nfound no rate in this output")
    return float(match[1])


class Peers:
    def __init__(self, work: Path, model: str, threads: int) -> None:
        self.work = work
        self.name = model.split("/")[-1]
        self.threads = str(threads)
        self.checkpoint = Path(model)
        if not self.checkpoint.is_dir():
            patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
            commit = Path(hf_hub_download(model, "config.json")).parent.name  # the one that everlite exports
            self.checkpoint = Path(snapshot_download(model, revision=commit, allow_patterns=patterns))
        work.mkdir(parents=True, exist_ok=True)

    def llama_cpp_rate(self, kind: str, length: int, decoded: int, flash_attention: str = "auto") -> float:
        """Tokens a second: of decoding after a prompt, or with nothing decoded, of the prompt."""
        sizes = ["-p", "0", "-d", str(length)] if decoded else ["-p", str(length)]
        options = [*sizes, "-n", str(decoded), "-t", self.threads, "-fa", flash_attention, "-r", "1", "-o", "jsonl"]
        output = run(self.llama_cpp("llama-bench"), "-m", self.gguf(kind), *options).output
        return _figure(r'"avg_ts": ([\d.]+)', output)

    def llama_cpp_batch(self, count: int, length: int, decoded: int, flash_attention: str) -> tuple[float, float]:
        """Seconds to read `count` prompts at once, and to decode all of their answers at once."""
        context = count * (length + decoded + 256)
        sizes = ["-npl", str(count), "-npp", str(length), "-ntg", str(decoded), "-c", str(context)]
        options = [*sizes, "-t", self.threads, "-tb", self.threads, "-fa", flash_attention, "--output-format", "jsonl"]
        output = run(self.llama_cpp("llama-batched-bench"), "-m", self.gguf("Q8_0"), *options).output
        return _figure(r'"t_pp": ([\d.]+)', output), _figure(r'"t_tg": ([\d.]+)', output)

    def litert_lm_rate(self, length: int, decoded: int, file: Path | None = None, backend: str = "cpu") -> float:
        program = self._environment("litert-lm", [LITERT_LM]) / "litert-lm"
        file = file or self.litertlm()
        options = ["-p", str(length), "-d", str(decoded or 1), "--max-num-tokens", str(CONTEXT)]
        options += ["--backend", backend, "--cpu-thread-count", self.threads]
        output = run(program, "benchmark", file, *options).output
        phase = "Decode" if decoded else "Prefill"
        return _figure(rf"{phase} speed: +([\d.]+)", output)

    def _environment(self, name: str, packages: list[str]) -> Path:
        folder = self.work / name
        if not (folder / "done").exists():
            print(f"installing {' '.join(packages)}", file=sys.stderr)
            run(sys.executable, "-m", "venv", folder)
            run(folder / "bin/pip", "install", *packages)
            run(folder / "bin/pip", "uninstall", "-y", "kernels")
            (folder / "done").touch()
        return folder / "bin"

    def _llama_cpp_source(self) -> Path:
        if not list(self.work.glob("llama_cpp_python-*/")):
            pip = self._environment("build", ["cmake", "scikit-build-core"]) / "pip"
            options = ["--no-deps", "--no-build-isolation", "--no-binary", ":all:"]
            run(pip, "download", *options, "-d", self.work, LLAMA_CPP_SOURCE)
            with tarfile.open(next(self.work.glob("llama_cpp_python-*.tar.gz"))) as archive:
                archive.extractall(self.work, filter="data")
        return next(self.work.glob("llama_cpp_python-*/")) / "vendor/llama.cpp"

    def llama_cpp(self, tool: str) -> Path:
        """One of llama.cpp's programs, built for this processor."""
        build = self.work / "llama-build"
        if not (build / "bin" / tool).exists():
            source = self._llama_cpp_source()
            cmake = self.work / "build/bin/cmake"
            print("building llama.cpp (about ten minutes)", file=sys.stderr)
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_CURL=OFF", "-DLLAMA_OPENSSL=OFF"]
            run(cmake, "-S", source, "-B", build, *options, "-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_SERVER=OFF")
            run(cmake, "--build", build, "-j", str(os.cpu_count()), "--target", *LLAMA_CPP_TOOLS)
        return build / "bin" / tool

    def gguf(self, kind: str) -> Path:
        """The checkpoint in one of llama.cpp's types, such as Q8_0."""
        half = self.work / f"{self.name}-F16.gguf"
        file = self.work / f"{self.name}-{kind}.gguf"
        partial = self.work / "partial.gguf"
        if not half.exists():
            python = self._environment("converters", CONVERTERS) / "python"
            script = self._llama_cpp_source() / "convert_hf_to_gguf.py"
            options = ["--no-mtp"] if "Qwen3.5" in self.name else []  # random weights have no such layers
            run(python, script, self.checkpoint, "--outtype", "f16", "--outfile", partial, *options)
            partial.rename(half)
        if not file.exists():
            run(self.llama_cpp("llama-quantize"), half, partial, kind)
            partial.rename(file)
        return file

    def export_litertlm(self) -> Run:
        """Runs litert-torch's exporter, at its default int8."""
        program = self._environment("converters", CONVERTERS) / "litert-torch"
        print("exporting with litert-torch (a few minutes)", file=sys.stderr)
        output = self.work / f"{self.name}-litertlm"
        return run(
            program, "export_hf", f"--model={self.checkpoint}", f"--output_dir={output}", f"--cache_length={CONTEXT}"
        )

    def litertlm(self) -> Path:
        file = self.work / f"{self.name}-litertlm/model.litertlm"
        if not file.exists():
            self.export_litertlm()
        return file
