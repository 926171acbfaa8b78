import numpy as np
import pytest

from everlite.text.sampling import Sampler, Sampling

LOGITS = np.log(np.array([0.05, 0.4, 0.1, 0.25, 0.2], np.float32))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.05, 0.4, 0.1, 0.25, 0.2]),
        ({"temperature": 0.5}, [0.0025, 0.16, 0.01, 0.0625, 0.04]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"logit_bias": {0: np.log(4), 1: -np.inf}}, [0.2, 0, 0.1, 0.25, 0.2]),
        ({"repetition_penalty": 2}, [0.0025, 0.16, 0.1, 0.0625, 0.2]),
        ({"presence_penalty": np.log(2)}, [0.05, 0.2, 0.1, 0.125, 0.2]),
        ({"frequency_penalty": np.log(2)}, [0.05, 0.1, 0.1, 0.125, 0.2]),
    ],
)
def test_the_histogram_follows_the_options(options, weights):
    settings = {"temperature": 1, **options}
    counts = np.bincount(
        [Sampler(Sampling(**settings, seed=seed)).pick(LOGITS, [0, 1, 3, 1], 3) for seed in range(4000)], minlength=5
    )
    expected = np.array(weights) / sum(weights)
    assert np.all(np.abs(counts / 4000 - expected) <= 4 * np.sqrt(expected * (1 - expected) / 4000))


def test_each_place_in_an_answer_has_its_own_draw():
    sampler = Sampler(Sampling(temperature=1, seed=0))
    forwards = [sampler.pick(LOGITS, [], place) for place in range(200)]
    assert forwards[::-1] == [sampler.pick(LOGITS, [], place) for place in reversed(range(200))]
    assert set(forwards) == set(range(5))
