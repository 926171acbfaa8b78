"""The voice detector that a speech bundle may hold. A bundle has one if its manifest lists the file.

Each signature takes `samples` [frames, CONTEXT + FRAME] and `state` [1, STATE_WIDTH], which starts as zeros. It gives
`probabilities` [frames, 1] and `new_state`.
"""

DETECTOR = "detector.tflite"
DETECTOR_LICENSE = "detector.LICENSE"

FRAME = 512  # samples at 16 kHz: 32 ms
CONTEXT = 64  # samples before a frame, which it is read with
STATE_WIDTH = 256  # an LSTM's hidden state and its cell
SIGNATURES = {32: "detect_32", 4: "detect_4", 1: "detect_1"}  # by frames, the most first
