"""Tiny random DFlash drafters, a slow one-shot reference for them, and a way to look inside the exported ones."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from everlite._backends.backend import Step
from support import tiny

TARGET = {"num_hidden_layers": 4}
MASK, BLOCK, CAPTURES = 263, 5, [2, 0]
CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "rms_norm_eps": 1e-4,
    "rope_theta": 300.0,
    "num_target_layers": 4,
    "block_size": BLOCK,
    "dflash_config": {"target_layer_ids": CAPTURES, "mask_token_id": MASK},
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "use_sliding_window": True}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 6}


def write_checkpoint(folder, gate=0, norms=False, fused=False, reduced=False, edit=None, **options):
    """`gate` is the number of gates in a layer. `options` go into config.json."""
    config, random = CONFIG | options, np.random.default_rng(1)
    width, count = config["hidden_size"], len(config["dflash_config"].get("target_layer_ids", range(2)))
    layers = tiny.shapes(config | {"tie_word_embeddings": True})
    shapes = {name.removeprefix("model."): shape for name, shape in layers.items() if "embed" not in name}
    shapes |= {"fc.weight": (width, count * width), "hidden_norm.weight": (width,)}
    shapes |= {f"aux_hidden_norms.{i}.weight": (width,) for i in range(count * norms)}
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        if gate:
            shapes[f"{layer}.self_attn.g_proj.weight"] = (gate, width)
        for part in ("attention_conv", "mlp_conv") if "conv_kernel_size" in config else ():
            taps, groups = config["conv_kernel_size"], width // config["conv_group_size"]
            shapes[f"{layer}.{part}.base_kernel"] = (2, taps, width)
            shapes[f"{layer}.{part}.kernel_projection.weight"] = (2 * taps * groups, width)
    if rank := config.get("selector_rank"):
        shapes["candidate_selector.hidden_projection.weight"] = (rank, width)
        shapes |= {f"candidate_selector.{s}_codebook": (tiny.VOCABULARY, rank) for s in ("predecessor", "successor")}
    weights = {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        gain = 0.4 if len(shape) != 2 or "kernel" in name else 1 if "codebook" in name else 1.5 * shape[1] ** -0.5
        weights[name] = 1 + values / 4 if "norm" in name else values * (gain / 8 if "kernel_proj" in name else gain)
    for layer in (f"layers.{i}.self_attn" for i in range(config["num_hidden_layers"] * fused)):
        weights[f"{layer}.qkv_proj.weight"] = np.vstack([weights.pop(f"{layer}.{part}_proj.weight") for part in "qkv"])
    if reduced:
        ids = np.arange(3, 250, 3)
        weights |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(tiny.VOCABULARY), ids)}
    if edit:
        edit(weights)
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny.write_json(folder / "config.json", config)
    return folder


def watched(model):
    """A session, and a list that gets the captures of each token that it reads."""
    session, captures = model.session(), []
    session.observe(lambda _, rows, __: captures.extend(rows.copy()))
    return session, captures


def block_after(session, anchor):
    """The exported drafter's outputs, and its likeliest proposal. The session must have read all its tokens."""
    engine = session._engine
    sequence = session._sequence.fork(len(session.tokens))
    sequence.evict(rows=1)
    engine.backend.make_room(sequence)
    step = Step(sequence, [anchor], 1)
    guesses = engine.draft_choice("dflash").sources[0].guess([step], [15])[0]
    outputs = {name: values.copy() for name, values in engine.backend.draft([step])[0].items()}
    path = ()
    while children := [other for other in guesses if other[:-1] == path]:
        path = max(children, key=guesses.get)
    return outputs, list(path)


def one_shot(made, captures, anchor, without=()):
    """Hidden states and logits in float64, from the captures of the tokens held, which are numbered from zero."""
    w = {n: v.astype(np.float64) for n, v in load_file(made.drafter / "model.safetensors").items()}
    target = load_file(made.checkpoint / "model.safetensors")
    config = json.loads((made.drafter / "config.json").read_text())
    size, block, length = config["head_dim"], config["block_size"], len(captures)

    def rms(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def project(x, name):
        if f"{name}.qkv_proj.weight" in w:
            parts = np.split(x @ w[f"{name}.qkv_proj.weight"].T, [-2 * size, -size], axis=1)
        else:
            parts = [x @ w[f"{name}.{part}_proj.weight"].T for part in "qkv"]
        return [part.reshape(len(x), -1, size) for part in parts]

    def turn(x, first):
        angles = np.arange(first, first + len(x))[:, None, None] * config["rope_theta"] ** (
            -np.arange(0, size, 2) / size
        )
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    parts = np.split(np.array(captures, np.float64), len(CAPTURES), axis=1)
    if "aux_hidden_norms.0.weight" in w and "norms" not in without:
        parts = [rms(part, f"aux_hidden_norms.{i}") for i, part in enumerate(parts)]
    feature = rms(np.hstack(parts) @ w["fc.weight"].T, "hidden_norm")
    table = target["model.embed_tokens.weight"]
    h = table[[anchor] + [MASK] * (block - 1)].astype(np.float64)
    for index, kind in enumerate(config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])):
        layer = f"layers.{index}"
        u, name = rms(h, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        context = rms(feature, f"{layer}.input_layernorm") if config.get("context_kv_layer_norm") else feature
        q, k, v = project(np.vstack([context, u]), name)
        q, k = turn(rms(q[length:], f"{name}.q_norm"), length), turn(rms(k, f"{name}.k_norm"), 0)
        scores = np.einsum("qhd,kd->hqk", q, k[:, 0]) / size**0.5
        if kind == "sliding_attention" and "windows" not in without:
            back = np.arange(length, length + block)[:, None] - np.arange(length + block)
            scores[:, (back < 0) | (back >= config["sliding_window"])] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        a = np.einsum("hqk,kd->qhd", weights / weights.sum(-1, keepdims=True), v[:, 0])
        if f"{name}.g_proj.weight" in w and "gate" not in without:
            a = a * np.logaddexp(0, u @ w[f"{name}.g_proj.weight"].T).reshape(block, a.shape[1], -1)
        h = h + a.reshape(block, -1) @ w[f"{name}.o_proj.weight"].T
        u = rms(h, f"{layer}.post_attention_layernorm")
        gate, up = (u @ w[f"{layer}.mlp.{part}_proj.weight"].T for part in ("gate", "up"))
        h = h + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj.weight"].T
    hidden = rms(h, "norm")
    logits = hidden @ target.get("lm_head.weight", table).T
    return hidden, logits[:, w["d2t"].astype(int) + np.arange(len(w["d2t"]))] if "d2t" in w else logits
