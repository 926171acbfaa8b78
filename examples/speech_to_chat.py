"""Answers what is said in a recording, a sentence or a pause at a time.

python examples/speech_to_chat.py nvidia/nemotron-3.5-asr-streaming-0.6b HuggingFaceTB/SmolLM2-135M-Instruct talk.mp3
"""

import sys

import everlite
import everlite_export


def main(speech_model: str, text_model: str, recording: str) -> None:
    ears = everlite.load(everlite_export.export(speech_model), lookahead=None)
    chat = everlite.load(everlite_export.export(text_model)).session()
    stream = ears.stream()
    answered = 0

    def answer(segments: list[everlite.Span]) -> int:
        for segment in segments[answered:]:
            print(f"> {segment.text}")
            print(chat.generate([{"role": "user", "content": segment.text}], max_tokens=64).text)
        return max(answered, len(segments))

    with everlite.open_audio(recording) as blocks:
        for block in blocks:
            if stream.push(block):
                answered = answer(stream.transcript.segments[:-1])  # the last may still grow
    answer(stream.finish().segments)


if __name__ == "__main__":
    main(*sys.argv[1:])
