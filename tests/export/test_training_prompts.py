"""How a drafter's training reads its prompts. oracles/test_dflash_oracles.py has the training itself."""

import pytest

import everlite
from everlite_export import ExportWarning
from everlite_export._training.answers import PromptEncoder
from support import tiny


@pytest.mark.filterwarnings("error::everlite_export.ExportWarning")
@pytest.mark.parametrize(("context", "limit"), [(2048, 512), (128, 64)])
def test_the_first_prompt_that_is_cut_gets_a_warning(bundle, context, limit):
    with everlite.load(bundle, context) as model:
        encoder = PromptEncoder(model)
        fitting = "x" * (limit - len(model.tokenizer.encode_chat(tiny.user(""))))
        assert encoder.encode(fitting) == model.tokenizer.encode_chat(tiny.user(fitting))

        longer = "y" + fitting
        with pytest.warns(ExportWarning, match=f"last {limit}; the first has {limit + 1}, and begins 'yxx"):
            assert encoder.encode(longer) == model.tokenizer.encode_chat(tiny.user(longer))[1:]
        assert len(encoder.encode(2 * longer)) == limit
