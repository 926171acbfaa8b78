"""The voice detector that a speech bundle may hold. A bundle has one if its manifest lists the file.

Each signature takes `samples` [frames, CONTEXT + FRAME] and `state` [STATE_ROWS, STATE_WIDTH], whose rows each start
as zeros, and all read the same frames. It gives `new_state`, and the first row's `probabilities` [frames, 1].
"""

DETECTOR = "detector.tflite"
DETECTOR_LICENSE = "detector.LICENSE"

FRAME = 512  # samples at 16 kHz: 32 ms
CONTEXT = 64  # samples before a frame, which it is read with
STATE_ROWS = 2
STATE_WIDTH = 256  # an LSTM's hidden state and its cell
SIGNATURES = {32: "detect_32", 8: "detect_8", 2: "detect_2", 1: "detect_1"}  # by frames, the most first
