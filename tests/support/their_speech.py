"""The speech model as transformers runs it. For tests marked `oracle`."""

import numpy as np

from everlite._speech.front_end import TRAILING_SILENCE


class Theirs:
    def __init__(self, checkpoint, lookahead, prompt=None):
        import torch
        import transformers as t

        kind = t.NemotronAsrStreamingForRNNT if prompt is None else t.Nemotron3_5AsrForRNNT
        self.model = kind.from_pretrained(checkpoint, dtype=torch.float32).eval().requires_grad_(False)
        self.blank = self.model.generation_config.decoder_start_token_id = self.model.config.blank_token_id
        self.extractor = t.NemotronAsrStreamingFeatureExtractor(self.model.config.encoder_config.num_mel_bins)
        self.options = {"num_lookahead_tokens": lookahead} | (
            {} if prompt is None else {"prompt_ids": torch.tensor([prompt])}
        )

    def mels(self, samples):
        """With the silence that we add at the end, and without the extra frame that it masks."""
        samples = np.pad(samples, (0, TRAILING_SILENCE))
        return self.extractor(samples, sampling_rate=16000, return_tensors="pt").input_features[:, :-1]

    def frames(self, mels):
        return self.model.get_audio_features(mels, **self.options).pooler_output[0].numpy()

    def tokens(self, mels):
        """Each with its frame."""
        output = self.model.generate(input_features=mels, max_new_tokens=10_000, **self.options)
        frames = (output.durations.cumsum(-1) - output.durations)[0].tolist()
        return [pair for pair in zip(output.sequences[0].tolist(), frames, strict=True) if pair[0] != self.blank]
