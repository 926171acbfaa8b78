"""Drafters against transformers and the authors' `dflash` package, and their training."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import everlite
import everlite_export
from support import tiny, tiny_drafter
from support.commands import everlite as command
from support.tiny_drafter import SECOND, SLIDING, block_after, watched

pytestmark = pytest.mark.oracle

IDS = tiny.tokens(30)


def theirs(checkpoint, folder, ids, anchor):
    """Captures, hidden states and proposals."""
    import torch
    import transformers
    from dflash import model as dflash

    config = json.loads((folder / "config.json").read_text())
    target = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    kind = dflash.DFlash2DraftModel if "selector_rank" in config else dflash.DFlashDraftModel
    drafter, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        states = target(torch.tensor([ids]), output_hidden_states=True).hidden_states
        captures = dflash.extract_context_feature(states, drafter.target_layer_ids)
        block = torch.tensor([[anchor] + [drafter.mask_token_id] * (drafter.block_size - 1)])
        embedded = dflash._raw_input_embeddings(target, block, config.get("input_embedding_scale", 1))
        positions = torch.arange(len(ids) + drafter.block_size)[None]
        hidden = drafter(position_ids=positions, noise_embedding=embedded, target_hidden=captures)
        logits = drafter.compute_logits(hidden, target.lm_head)
        proposal = logits[:, 1:].argmax(-1)
        if "selector_rank" in config:
            selected = drafter.propose(hidden[:, 1:], block[:, 0], target.lm_head, 0)[0]
            assert selected.tolist() != proposal.tolist()
            proposal = selected
    return captures[0].numpy(), hidden[0].numpy(), logits[0].numpy(), proposal[0].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "dflash_config": {"mask_token_id": 5},
            "target": tiny.FAMILIES["qwen3"] | {"layer_types": None} | tiny_drafter.TARGET,
        },
        {"attention_bias": True, "input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 5},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
        {"target": tiny.FAMILIES["gemma3"] | tiny_drafter.TARGET, "is_causal": True},
        SLIDING,
        SLIDING | {"is_causal": False},
        SECOND,
    ],
)
def test_captures_hidden_states_and_proposals(make_drafted, options):
    made = make_drafted(**options)
    session, captures = watched(everlite.load(made.bundle, threads=1))
    session.feed(IDS)
    outputs, proposal = block_after(session, 7)
    *expected, their_proposal = theirs(made.checkpoint, made.drafter, IDS, 7)
    for ours, wanted in zip([captures, outputs["hidden"], outputs["logits"]], expected, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-3)
    assert proposal == their_proposal[: len(proposal)] != []


@pytest.fixture(scope="module")
def trained(make, tmp_path_factory):
    """Interrupted after its first save, and resumed by the command."""
    from everlite_export._training import train
    from everlite_export._training.fit import Fit

    folder, checkpoint = tmp_path_factory.mktemp("training"), make(**tiny_drafter.TARGET).checkpoint
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"é {n * n}"}) + "\r\n" for n in range(40)))
    step, steps = Fit.step, []

    def interrupt(self, progress):
        if (folder / "drafter/unfinished/state.safetensors").exists():
            raise KeyboardInterrupt
        steps.append(progress)
        return step(self, progress)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Fit, "step", interrupt)
        # Saves go by the clock. On this one a step takes 0.1 s, however slow the machine is.
        patch.setattr(train, "time", SimpleNamespace(monotonic=itertools.count(0, 0.1).__next__))
        everlite_export.train_drafter(checkpoint, folder / "prompts.jsonl", folder / "drafter", 0.2)
    assert load_file(folder / "drafter/unfinished/state.safetensors")["steps"] == len(steps) > 20
    with pytest.raises(everlite.Error, match="other settings"):
        everlite_export.train_drafter(checkpoint, folder / "prompts.jsonl", folder / "drafter", 0.2, layers=1)
    words = "--prompts", folder / "prompts.jsonl", "--minutes", 0.01, "-o", folder / "drafter", "--json"
    done = command("train-drafter", checkpoint, *words)
    assert "Answering" not in done.stderr
    assert json.loads(done.stdout)["steps"] == len(steps) + 1  # the saved seconds count, and these are used up
    assert sorted(path.name for path in (folder / "drafter").iterdir()) == ["config.json", "model.safetensors"]
    return checkpoint, folder / "drafter"


def test_training_warns_of_a_prompt_that_it_cuts(make, tmp_path):
    (tmp_path / "prompts.txt").write_text("short\nbrief\n" + "long " * 120)
    checkpoint = make(**tiny_drafter.TARGET).checkpoint
    with pytest.warns(everlite_export.ExportWarning, match="cut to their last 512.*begins 'long long"):
        trained = everlite_export.train_drafter(checkpoint, tmp_path / "prompts.txt", tmp_path / "drafter", 0.01)
    assert trained.answers == 3


def forward(drafter, checkpoint, captures, anchors, tokens):
    from everlite_export._training import network

    weights, config = load_file(drafter / "model.safetensors"), json.loads((drafter / "config.json").read_text())
    mask, table = config["dflash_config"]["mask_token_id"], load_file(checkpoint / "model.safetensors")
    blocks = table["model.embed_tokens.weight"][np.array([[[token, mask, mask, mask] for token in tokens]])]
    shape = network.Shape(64, len(config["dflash_config"]["target_layer_ids"]), 2, 4)
    return network.forward(weights, shape, np.array([captures]), np.array([anchors], np.int32), blocks).numpy()[0]


def test_training_computes_what_we_and_dflash_load(trained):
    checkpoint, drafter = trained
    model = everlite.load(everlite_export.export(checkpoint, weights="float32", drafter=drafter), threads=1)
    session, captures = watched(model)
    session.feed(IDS)
    in_training = forward(drafter, checkpoint, captures, [11, len(IDS)], [IDS[11], 7])
    np.testing.assert_allclose(in_training[1], block_after(session, 7)[0]["hidden"], atol=2e-3)
    np.testing.assert_allclose(in_training[0], theirs(checkpoint, drafter, IDS[:11], IDS[11])[1], atol=2e-3)


def test_training_learns_from_the_captures():
    """The captures tell the next tokens, which are otherwise random."""
    from everlite_export._checkpoint.matrix import Matrix
    from everlite_export._training.answers import Answer
    from everlite_export._training.fit import Fit
    from everlite_export._training.network import Shape

    random = np.random.default_rng(0)
    table, answers = random.standard_normal((12, 64), np.float32) / 4, []
    for _ in range(60):
        tokens = random.integers(11, size=24)
        answers.append(Answer(tokens, 4, np.hstack([table[np.roll(tokens, -shift)] for shift in (2, 1)])[:-1] * 4))
    fit = Fit(Shape(64, 1, 1, 2), answers[5:], *[Matrix.of("table", table)] * 2, mask=11)
    before = fit.tokens_per_step(answers[:5])
    for step in range(80):
        fit.step(step / 80)
    assert before < 1.3 and fit.tokens_per_step(answers[:5]) > 1.7


def test_training_cannot_see_its_labels(trained):
    checkpoint, drafter = trained
    captures = np.random.default_rng(0).standard_normal((30, 128), np.float32)
    clean = forward(drafter, checkpoint, captures, [10, 11], [1, 2])
    captures[10:] += 1  # the anchor's own row predicts the first label
    changed = forward(drafter, checkpoint, captures, [10, 11], [1, 3])
    assert np.array_equal(clean[0], changed[0]) and not np.allclose(clean[1], changed[1], atol=1e-3)
