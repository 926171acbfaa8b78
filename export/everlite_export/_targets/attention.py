"""softmax(q k' + mask) v in built-in operators, for every target. Targets differ only in how they hold k and v."""

from collections.abc import Callable
from dataclasses import dataclass

from everlite_export._tflite.graph import Shape, Tensor


@dataclass(frozen=True)
class Rows:
    """Keys or values, in one or more parts along the tokens' axis."""

    parts: list[Tensor]  # each [sessions, heads, tokens, head_dim]
    scales: Tensor | None = None  # [sessions, heads, 1, tokens], for an int8 cache
    transposed: bool = False  # the parts are [sessions, heads, head_dim, tokens]
    merged_shape: Shape | None = None  # for queries that are laid out otherwise

    @property
    def token_axis(self) -> int:
        return 3 if self.transposed else 2

    def merged(self) -> "Rows":
        """As one part, with the scales applied."""
        whole = self.parts[0].graph.concat(self.parts, self.token_axis)
        if self.scales:
            whole *= self.scales.reshape(*whole.shape[:2], -1, 1)
        if self.merged_shape:
            whole = whole.reshape(*self.merged_shape)
        return Rows([whole], transposed=self.transposed)


def attention(
    q: Tensor,
    keys: Rows,
    values: Rows,
    mask: Callable[[], Tensor] | None,
    *,
    merge: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """q and the result: [sessions, heads, queries, head_dim]. `mask` and `bias` are added to the scores.

    Joining parts and applying scales are copies, so they should fall on the smaller side. They fall on the scores,
    unless `merge` says that those dwarf the cache.
    """
    g = q.graph
    if merge:
        keys = keys.merged()
    scores = g.concat([g.matmul(q, part, transpose_y=not keys.transposed) for part in keys.parts], 3)
    hiding = mask() if mask else None
    if keys.scales:
        scores *= keys.scales
    if bias:
        scores += bias
    if hiding:
        scores += hiding
    weights = g.softmax(scores)

    if merge:
        values = values.merged()
    if values.scales:
        weights *= values.scales
    shares = _split_like(weights, values)
    sums = [g.matmul(share, part, values.transposed) for share, part in zip(shares, values.parts, strict=True)]
    return sum(sums[1:], sums[0])


def _split_like(weights: Tensor, values: Rows) -> list[Tensor]:
    """The weights of each part's tokens. All parts but the last must have a fixed length."""
    if len(values.parts) == 1:
        return [weights]
    shares = []
    start = 0
    for part in values.parts[:-1]:
        stop = start + part.shape[values.token_axis]
        shares.append(weights.graph.slice(weights, 3, start, stop))
        start = stop
    return [*shares, weights.graph.slice(weights, 3, start)]
