// Products in plain C. They state the maths that the vector versions follow.

static void transform_row(float *out, const float *x, const RowTransform *transform) {
  int size = transform->size;
  for (int at = 0; at < size; at++) {
    out[at] = x[at];
    if (!transform->up) continue;
    float logit = x[at] * (transform->gate[0] + transform->gate[1] * x[at] * x[at]);
    out[at] *= transform->up[at] / (1 + exp2f(-LOG2_E * logit));
  }
  normalise_row(out, transform);
  for (int half = 1; half < transform->block; half *= 2) add_and_subtract(out, size, half);
}

static float encode_row(char *out, const float *row, int channels, int bits, int transposes) {
  (void)transposes;
  if (bits == 32) {
    memcpy(out, row, channels * sizeof(float));
    return 1;
  }
  float scale = greatest_magnitude(row, channels) + SMALLEST_SCALE;
  round_row((int16_t *)out, row, channels, most_activation(channels) / scale);
  return scale / most_activation(channels);
}

static void multiply_panel(const Panel *panel) {
  for (int row = 0; row < panel->rows; row++) {
    const char *activations = panel->activations + row * panel->activations_stride;
    for (int output = 0; output < panel->outputs; output++) {
      const char *weights = panel->weights + (int64_t)output * panel->channels * panel->bits / 8;
      panel->out[row * panel->out_stride + output] = dot_from(0, activations, weights, panel->channels, panel->bits);
    }
  }
}

static void add_weighted(const Weighted *sum) { add_weighted_from(0, sum); }
