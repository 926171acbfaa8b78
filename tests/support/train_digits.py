"""Trains the tiny Nemotron in fixtures/digits with transformers.

In tests/: python -m support.train_digits spoken-digits.tar.gz
"""

import sys

import numpy as np
import soxr
import torch
import transformers

from support import digits, tiny_speech

STEPS, BATCH, LENGTH, MELS, BLANK, FLOOR = 1500, 12, 3, 64, 11, 2.0**-24
LOOKAHEADS = [6, 3, 1, 0]
ENCODER = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 192,
    "subsampling_conv_channels": 32,
    "num_mel_bins": MELS,
    "sliding_window": 29,
    "scale_input": False,
    "layerdrop": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "initializer_range": 0.06,
}


def mel_powers(clips):
    """Each clip at three speeds."""
    extractor, result = transformers.NemotronAsrStreamingFeatureExtractor(MELS), []
    for digit, _, samples in clips:
        for rate in (14500, 16000, 17500):
            mels = extractor(np.pad(soxr.resample(samples, rate, 16000), 320), sampling_rate=16000, return_tensors="np")
            result.append((digit + 1, (np.exp(mels.input_features[0, :-1]) - FLOOR).clip(0)))
    return result


def example(clips, random):
    """Log-mels, tokens, and the encoder frame at which each word ends."""
    parts, tokens, ends, spoken = [], [], [], []
    for index in random.integers(len(clips), size=LENGTH):
        token, power = clips[index]
        power = power * np.exp(random.normal(0, 1.2) + random.normal(0, 0.5) * np.linspace(-1, 1, MELS))
        power[:, (band := random.integers(MELS)) : band + random.integers(5)] *= 0.03
        pause = random.integers(2, 40 if random.random() < 0.9 else 120)
        parts += [np.zeros((pause, MELS)), power]
        spoken += [False] * pause + [True] * len(power)
        tokens.append(token)
        ends.append(len(spoken) // 8)
    power = np.concatenate([*parts, np.zeros((30, MELS))])
    if random.random() < 0.4:
        power += random.exponential(np.exp(random.uniform(-18, -12)), power.shape)
    mels = np.log(power + FLOOR)
    if random.random() < 0.3:  # as a speaker's mask leaves them
        mels[: len(spoken)] *= np.convolve(spoken, np.ones(9), "same")[:, None] > 0
        mels[len(spoken) + 4 :] = 0
    return mels, tokens, ends


def transducer_loss(logits, tokens, ends):
    """logits: [batch, frames, tokens + 1, vocabulary]. A word may come out only near its end, which speeds learning."""
    scores, frames = logits.log_softmax(-1), torch.arange(logits.shape[1])
    blanks = torch.nn.functional.pad(scores[..., BLANK].cumsum(1), (0, 0, 1, 0))  # all before each frame
    reached = blanks[:, :-1, 0]
    for index in range(tokens.shape[1]):
        emitted = scores[torch.arange(len(tokens)), :, index, tokens[:, index]]
        far = (frames - ends[:, index, None]).abs() > 2
        before = blanks[:, :-1, index + 1]
        reached = before + torch.logcumsumexp(reached + emitted - 1e3 * far - before, 1)
    return -(reached[:, -1] + scores[:, -1, -1, BLANK]).mean() / tokens.shape[1]


def main(archive):
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    random, clips = np.random.default_rng(0), mel_powers(digits.clips(archive, "train"))
    sizes = {"vocab_size": BLANK + 1, "blank_token_id": BLANK, "decoder_hidden_size": 48, "num_decoder_layers": 1}
    model = transformers.NemotronAsrStreamingForRNNT(
        transformers.NemotronAsrStreamingConfig(encoder_config=ENCODER, **sizes)
    )
    for layer in model.encoder.subsampling.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    first = model.encoder.subsampling.conv_in  # the mels are not normalised, so this layer starts by doing that
    first.weight.data /= 5
    first.bias.data = 10 * first.weight.data.sum((1, 2, 3))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        if not step % 4:  # batches of about one length
            pool = sorted((example(clips, random) for _ in range(4 * BATCH)), key=lambda item: len(item[0]))
        mels, tokens, ends = zip(*pool[step % 4 * BATCH :][:BATCH], strict=True)
        features = np.array([np.pad(m, [(0, len(mels[-1]) - len(m)), (0, 0)], "edge") for m in mels], np.float32)
        tokens, lookahead = torch.tensor(tokens), int(random.choice(LOOKAHEADS))
        # Earlier words stand before these, or the predictor would learn to stop after LENGTH of them.
        earlier = torch.randint(1, BLANK, (BATCH, max(0, int(random.integers(-4, 10)))))
        history = torch.nn.functional.pad(torch.cat([earlier, tokens], 1), (1, 0), value=BLANK)
        logits = model(torch.from_numpy(features), decoder_input_ids=history, num_lookahead_tokens=lookahead).logits
        loss = transducer_loss(logits[:, :, -LENGTH - 1 :], tokens, torch.tensor(ends))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if not step % 50:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.generation_config.decoder_start_token_id = BLANK
    model.half().save_pretrained(digits.CHECKPOINT)
    tiny_speech.write_processor(digits.CHECKPOINT, [f"▁{word}" for word in digits.WORDS], MELS, LOOKAHEADS)


if __name__ == "__main__":
    main(sys.argv[1])
