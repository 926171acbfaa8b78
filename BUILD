load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

package(default_visibility = ["//visibility:public"])

# The runtime looks for the library beside its own code. The flags are those of tools/build_kernels.py.
cc_binary(
    name = "runtime/everlite/_native/kernels-bazel.so",
    srcs = glob(["runtime/kernels/*"]),
    copts = [
        "-O3",
        "-std=gnu11",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
    ],
    linkopts = [
        "-lm",
        "-pthread",
    ],
    linkshared = True,
)

alias(
    name = "kernels",
    actual = "runtime/everlite/_native/kernels-bazel.so",
)

py_library(
    name = "everlite_runtime",
    srcs = glob(["runtime/everlite/**/*.py"]),
    data = [":kernels"],
    imports = ["runtime"],
    deps = [
        "@pypi//ai_edge_litert",
        "@pypi//filelock",
        "@pypi//flatbuffers",
        "@pypi//jinja2",
        "@pypi//msgspec",
        "@pypi//numpy",
        "@pypi//psutil",
        "@pypi//safetensors",
        "@pypi//tokenizers",
    ],
)

py_library(
    name = "everlite_export",
    srcs = glob(["export/everlite_export/**/*.py"]),
    imports = ["export"],
    deps = [
        ":everlite_runtime",
        "@pypi//huggingface_hub",
        "@pypi//ml_dtypes",
        "@pypi//tqdm",
    ],
)

# With the serve, speech and litertlm extras.
py_library(
    name = "everlite_cli",
    srcs = glob(["cli/everlite_cli/**/*.py"]),
    data = glob(["cli/everlite_cli/server/web/*"]),
    imports = ["cli"],
    deps = [
        ":everlite_export",
        "@pypi//absl_py",
        "@pypi//av",
        "@pypi//litert_lm_builder",
        "@pypi//llguidance",
        "@pypi//prometheus_client",
        "@pypi//prompt_toolkit",
        "@pypi//protobuf",
        "@pypi//pydantic",
        "@pypi//python_multipart",
        "@pypi//sentencepiece",
        "@pypi//sounddevice",
        "@pypi//soxr",
        "@pypi//starlette",
        "@pypi//uvicorn",
        "@pypi//websockets",
    ],
)

py_binary(
    name = "everlite",
    srcs = ["cli/everlite_cli/__main__.py"],
    legacy_create_init = False,
    main = "cli/everlite_cli/__main__.py",
    deps = [":everlite_cli"],
)

py_binary(
    name = "export_model",
    srcs = ["export/export_model.py"],
    legacy_create_init = False,
    deps = [
        ":everlite_export",
        "@pypi//absl_py",
    ],
)

# One target for each file of tests, such as //:test_eviction. Those in oracles/ and devices/ need more than Bazel has.
[
    py_test(
        name = file.rpartition("/")[2].removesuffix(".py"),
        srcs = glob(["tests/support/*.py"]) + [
            "tests/conftest.py",
            file,
        ],
        args = [file],
        data = glob([
            "examples/*.py",
            "tests/**/*.py",
            "tests/fixtures/**",
            "tests/project/surfaces/*",
        ]) + [
            "export/export_model.py",
            "pyproject.toml",
        ],
        legacy_create_init = False,
        main = "tests/support/bazel_main.py",
        deps = [
            ":everlite_cli",
            "@pypi//hypothesis",
            "@pypi//openai",
            "@pypi//pytest",
            "@pypi//soundfile",
        ],
    )
    for file in glob([
        "tests/cli/test_*.py",
        "tests/export/test_*.py",
        "tests/project/test_*.py",
        "tests/runtime/test_*.py",
    ])
]
