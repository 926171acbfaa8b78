"""Imports TensorFlow, which only an extra installs."""

import os
from typing import Any

from everlite import Error


def require_tensorflow(purpose: str) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow
    except ImportError:
        raise Error(f"{purpose} needs TensorFlow; in everlite's folder, run: pip install '.[tensorflow]'") from None
    return tensorflow
