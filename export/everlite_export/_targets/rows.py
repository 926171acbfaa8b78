"""How a signature lays out a step's rows."""

from everlite.format.layout import Signature
from everlite_export._tflite.graph import FREE_AXIS, Graph, Tensor


class StepRows:
    """A reshape can leave only one axis free, so a signature has either one session or a fixed number of rows."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self.graph = graph
        self.signature = signature
        self.sessions = signature.sessions or FREE_AXIS
        self.rows = signature.rows or FREE_AXIS

    def by_head(self, x: Tensor, head_dim: int) -> Tensor:
        """[sessions * rows, width] -> [sessions, heads, rows, head_dim]."""
        heads = x.shape[1] // head_dim
        if self.signature.rows == 1:
            return x.reshape(-1, heads, 1, head_dim)
        if self.signature.rows:
            return x.reshape(-1, self.rows, heads, head_dim).transpose(0, 2, 1, 3)
        return x.reshape(1, -1, heads, head_dim).transpose(0, 2, 1, 3)

    def by_row(self, x: Tensor) -> Tensor:
        """The other way."""
        width = x.shape[1] * x.shape[3]
        if self.signature.rows != 1:
            x = x.transpose(0, 2, 1, 3)
        return x.reshape(-1, width)
