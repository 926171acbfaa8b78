"""StreamingLLM done the slow, obvious way, in float64.

It reads one token at a time, stores keys unrotated, deletes dropped ones from a list, and numbers what is left from
zero at every step. It shares no code with everlite. From the manifest it takes only each layer's frequencies and
window, which the tests against transformers check.
"""

import json

import numpy as np
from safetensors.numpy import load_file


class Reference:
    def __init__(self, checkpoint, bundle, context, keep, drop):
        self.weights = {n: w.astype(np.float64) for n, w in load_file(checkpoint / "model.safetensors").items()}
        self.config = json.loads((checkpoint / "config.json").read_text())
        self.layout = json.loads((bundle / "manifest.json").read_text())["cache"]
        self.context, self.keep, self.drop = context, keep, drop
        self.gemma = self.config["model_type"] == "gemma3_text"
        self.held = [[] for _ in self.layout["layers"]]  # per layer, a (key, value) for each token
        self.evictions = 0

    def norm(self, x, name):
        if f"{name}.weight" not in self.weights:
            return x
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / rms * (self.weights[f"{name}.weight"] + self.gemma)

    def linear(self, x, *names):
        return np.concatenate([self.weights[f"{n}.weight"] @ x + self.weights.get(f"{n}.bias", 0) for n in names])

    def rotate(self, x, positions, layer):
        if layer["rotary"] is None:
            return x
        rotary = self.layout["rotaries"][layer["rotary"]]
        long = rotary["long_after"] is not None and self.context > rotary["long_after"]
        frequencies = np.array(rotary["long_frequencies" if long else "frequencies"])
        half = len(frequencies)
        turn = rotary["factor"] * np.exp(1j * positions[:, None, None] * frequencies)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def attention(self, h, name, layer, held):
        size, heads = self.layout["head_size"], self.layout["heads"]
        parts = ["qkv"] if f"{name}.qkv_proj.weight" in self.weights else "qkv"
        rows = self.linear(h, *(f"{name}.{part}_proj" for part in parts)).reshape(-1, size)
        q, k, v = rows[: -2 * heads], rows[-2 * heads : -heads], rows[-heads:]
        held.append((self.norm(k, f"{name}.k_norm"), v))
        positions = np.arange(len(held))[-(layer["window"] or len(held)) :]
        keys, values = (np.array([held[p][i] for p in positions]).repeat(len(q) // heads, 1) for i in (0, 1))
        q = self.rotate(self.norm(q, f"{name}.q_norm")[None], positions[-1:], layer)
        scale = self.config.get("attention_multiplier") or self.config.get("query_pre_attn_scalar", size) ** -0.5
        rotary = self.config.get("rope_parameters", {})
        if "llama_4_scaling_beta" in rotary:
            spans = positions[-1] // rotary["original_max_position_embeddings"]
            scale *= 1 + rotary["llama_4_scaling_beta"] * np.log(1 + spans)
        scores = (q * self.rotate(keys, positions, layer)).sum(-1) * scale
        weights = np.exp(scores - scores.max(0))
        return self.linear((weights[..., None] / weights.sum(0)[:, None] * values).sum(0).ravel(), f"{name}.o_proj")

    def mlp(self, h, name):
        parts = ["gate_up"] if f"{name}.gate_up_proj.weight" in self.weights else ["gate", "up"]
        g, up = np.split(self.linear(h, *(f"{name}.{part}_proj" for part in parts)), 2)
        gate = (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2 if self.gemma else 1 / (1 + np.exp(-g))
        return self.linear(g * gate * up, f"{name}.down_proj")

    def step(self, token):
        if len(self.held[0]) == self.context:
            self.evictions += 1
            for held in self.held:
                del held[self.keep : self.keep + self.drop]
        table = self.weights["model.embed_tokens.weight"]
        x = table[token] * (table.shape[1] ** 0.5 if self.gemma else self.config.get("embedding_multiplier", 1))
        branch = self.config.get("residual_multiplier", 1)
        for index, (layer, held) in enumerate(zip(self.layout["layers"], self.held, strict=True)):
            name = f"model.layers.{index}"
            a = self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer, held)
            if self.gemma:
                x = x + self.norm(a, f"{name}.post_attention_layernorm")
                m = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
                x = x + self.norm(m, f"{name}.post_feedforward_layernorm")
            else:
                x = x + branch * a
                x = x + branch * self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        logits = self.weights.get("lm_head.weight", table) @ self.norm(x, "model.norm")
        logits /= self.config.get("logits_scaling", 1)
        cap = self.config.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def logits(self, ids):
        return np.array([self.step(token) for token in ids])


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def kl(reference, logits):
    p, q = log_softmax(reference.astype(np.float64)), log_softmax(logits.astype(np.float64))
    return (np.exp(p) * (p - q)).sum(-1).mean()
