"""Teaches a drafter the model's own distribution over each of the next few tokens."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from everlite.common.arrays import Array
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._training.answers import Answer
from everlite_export._training.network import Shape, Tensor, forward, initial_weights
from everlite_export._training.optimizer import Optimizer

_DRAFT_VOCAB_SIZE = 4096
_BATCH_SIZE = 8  # answers
_ANCHORS = 48  # blocks drawn from each answer in a step
_LEARNING_RATE = 2.5e-3
_WARM_UP_STEPS = 15
_COOL_DOWN_FROM = 0.4  # share of the training's time
_LABEL_TEMPERATURE = 0.6  # between the model's distribution, which teaches more, and its greedy choice
_DECAY = 2  # rows after which a token's weight has fallen by e; a later one counts only if the earlier ones hit


class Fit:
    def __init__(self, shape: Shape, answers: Sequence[Answer], embedding: Matrix, head: Matrix, mask: int) -> None:
        self._shape = shape
        self._answers = answers
        self._mask = mask
        counts = np.bincount(np.concatenate([a.tokens[a.start :] for a in answers]), minlength=head.shape[0])
        self.ids = np.sort(np.argsort(-counts, kind="stable")[:_DRAFT_VOCAB_SIZE])
        self._head = tf.constant(head.some_rows(self.ids).whole())
        self._embedding = embedding.whole()

        sample = np.concatenate([a.features[a.start :] for a in answers[:64]]).astype(np.float32)
        captures = sample[:, : -shape.width]
        head_inputs = sample[:, -shape.width :]
        # A few channels dwarf the rest. Evening them out and removing the mean are linear, and so fold into `fc`.
        self._scales = 1 / (captures.std(axis=0) + 1e-3 * captures.std())
        mean = captures.mean(axis=0) * self._scales
        self._mean = mean / np.linalg.norm(mean)
        self._weights = {name: tf.Variable(values) for name, values in initial_weights(shape, head_inputs).items()}
        self._optimizer = Optimizer(self._weights)
        self.variables = self._weights | self._optimizer.state
        floats, integers = (tf.TensorSpec(None, dtype) for dtype in (tf.float32, tf.int32))
        self._train = tf.function(self._step, input_signature=[floats, integers, *[floats] * 4], autograph=False)

    def _folded(self) -> dict[str, Tensor]:
        fc = self._weights["fc.weight"]
        return self._weights | {"fc.weight": (fc - (fc @ self._mean[:, None]) * self._mean) * self._scales}

    def weights(self) -> Mapping[str, Array]:
        return {name: tensor.numpy() for name, tensor in self._folded().items()}

    def _logits(self, hidden: Tensor) -> Tensor:
        return tf.matmul(tf.reshape(hidden, [-1, self._shape.width]), self._head, transpose_b=True)

    def _predict(self, captures: Tensor, anchors: Tensor, blocks: Tensor) -> Tensor:
        return self._logits(forward(self._folded(), self._shape, captures, anchors, blocks)[:, :, 1:])

    def _step(
        self, captures: Tensor, anchors: Tensor, blocks: Tensor, wanted: Tensor, shares: Tensor, rate: Tensor
    ) -> Tensor:
        captures = tf.ensure_shape(captures, [None] * 3)
        anchors = tf.ensure_shape(anchors, [None] * 2)
        labels = tf.nn.softmax(self._logits(wanted) / _LABEL_TEMPERATURE)
        with tf.GradientTape() as tape:
            losses = tf.nn.softmax_cross_entropy_with_logits(labels, self._predict(captures, anchors, blocks))
            loss = tf.reduce_sum(losses * tf.reshape(shares, [-1])) / (tf.reduce_sum(shares) + 1e-9)
        self._optimizer.apply(tape.gradient(loss, self._weights), rate)
        return loss

    def _inputs(self, answers: Sequence[Answer], anchors: Array) -> tuple[Array, Array, Array]:
        shape = self._shape
        captures = np.zeros((len(answers), anchors.max(), shape.captures * shape.width), np.float32)
        tokens = np.full((*anchors.shape, shape.block), self._mask)
        for index, (answer, at) in enumerate(zip(answers, anchors, strict=True)):
            captures[index, : at.max()] = answer.features[: at.max(), : -shape.width]
            tokens[index, :, 0] = answer.tokens[at]
        return captures, anchors.astype(np.int32), self._embedding[tokens]

    def step(self, progress: float) -> float:
        """`progress` runs from 0 to 1. Returns the loss."""
        steps = int(self.variables["steps"])
        shape = self._shape
        random = np.random.default_rng(steps)
        # Of a larger draw, those of about one length, so that little is padding.
        drawn = sorted(
            (self._answers[i] for i in random.integers(len(self._answers), size=4 * _BATCH_SIZE)),
            key=lambda a: len(a.tokens),
        )
        answers = drawn[steps % 4 * _BATCH_SIZE :][:_BATCH_SIZE]
        anchors = np.array(
            [np.resize(random.permutation(range(a.start, len(a.tokens) - 1)), _ANCHORS) for a in answers]
        )
        wanted = []
        shares = []
        for answer, at in zip(answers, anchors, strict=True):
            rows = at[:, None] + np.arange(shape.block - 1)  # the model's row that predicts each token of the block
            inside = np.minimum(rows, len(answer.features) - 1)
            wanted.append(answer.features[inside, -shape.width :].astype(np.float32))
            known = (rows == inside) & np.isin(answer.tokens[inside + 1], self.ids)
            shares.append(known * np.exp(-np.arange(shape.block - 1) / _DECAY))
        warm_up = (steps + 1) / _WARM_UP_STEPS
        cool_down = max(0.02, (1 - progress) / (1 - _COOL_DOWN_FROM))
        rate = _LEARNING_RATE * min(warm_up, 1, cool_down)
        loss = self._train(*self._inputs(answers, anchors), np.array(wanted), np.array(shares, np.float32), rate)
        self._optimizer.refresh()
        return float(loss)

    def tokens_per_step(self, answers: Sequence[Answer]) -> float:
        """If the likeliest token of every row of the block were verified."""
        tokens = 0
        steps = 0
        for answer in answers:
            anchors = np.arange(answer.start, len(answer.tokens) - 1)
            best = self._predict(*self._inputs([answer], anchors[None])).numpy().argmax(axis=1)
            guesses = self.ids[best].reshape(len(anchors), -1)
            at = 0
            while at < len(anchors):
                truth = answer.tokens[anchors[at] + 1 : -1][: guesses.shape[1]]
                accepted = int(np.cumprod(guesses[at, : len(truth)] == truth).sum())
                at += 1 + accepted
                steps += 1
            tokens += at
        return tokens / steps
