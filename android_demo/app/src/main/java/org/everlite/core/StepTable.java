package org.everlite.core;

import java.nio.ByteBuffer;
import java.nio.LongBuffer;

/**
 * Tells the kernels about the next run of one sequence, in the structures of runtime/kernels/kernels.h. The kernels
 * trust its addresses, so every size and slot is checked here against the memory behind them.
 */
final class StepTable {
  private static final int MOST_RUNS = 3;
  private static final int STEP_FIELDS = 6;
  private static final int RECURRENCE = 5; // index of that field
  private static final int STATE_FIELDS = 7;
  private static final int SEQUENCE_FIELDS = 10 + 3 * MOST_RUNS;
  private static final int SUCCESS = 0;
  private static final int OUT_OF_MEMORY = 2;

  final ByteBuffer memory; // the Step, then each State, each state's Sequence, an empty Recurrence, and the depths
  private final LongBuffer fields;
  private final int states;
  private final int firstSequence; // index of a field, as are the next two
  private final int noRecurrence;
  private final int firstDepth;
  private int rows;

  StepTable(int states) {
    this.states = states;
    firstSequence = STEP_FIELDS + states * STATE_FIELDS;
    noRecurrence = firstSequence + states * SEQUENCE_FIELDS;
    firstDepth = noRecurrence + RecurrentTable.RECURRENCE_FIELDS;
    memory = Native.allocate(8L * (firstDepth + CpuBackend.CHUNK));
    fields = memory.asLongBuffer();
    for (int row = 0; row < CpuBackend.CHUNK; row++) fields.put(firstDepth + row, row);
  }

  static void require(boolean holds, String what) {
    if (!holds) throw new IllegalArgumentException("the kernels cannot take " + what);
  }

  private long addressOfField(int index) {
    return Native.address(memory) + 8L * index;
  }

  static long addressOf(Tensor tensor, Tensor.Type type, long elements) {
    require(tensor.type == type && elements <= tensor.capacity, "this tensor");
    return Native.address(tensor.bytes);
  }

  /** Writes the address and the stride. */
  private void putStack(Tensor.Stack stack, Tensor.Type type, int tensors, long elements) {
    require(stack.tensors.length == tensors, "a cache of another shape");
    fields.put(addressOf(stack.tensors[0], type, elements));
    fields.put(stack.stride);
  }

  /** Starts a step. The kernels refuse a state until it is described. */
  void begin(int rows) {
    require(rows >= 1 && rows <= CpuBackend.CHUNK, "so many rows");
    this.rows = rows;
    fields.position(0);
    fields.put(SUCCESS);
    fields.put(rows);
    fields.put(1); // sequences
    fields.put(states);
    fields.put(addressOfField(STEP_FIELDS));
    fields.put(addressOfField(noRecurrence));
    while (fields.position() < firstDepth) fields.put(0);
  }

  /** For the rows after {@code length} tokens. The caller must keep {@code group} until the run has ended. */
  void describe(int state, KVGroup group, int length, int dropped) {
    require(state >= 0 && state < states, "this state");
    int sequence = firstSequence + state * SEQUENCE_FIELDS;
    fields.position(sequence);
    putCache(group);
    fields.put(0); // its first row
    fields.put(rows);
    fields.put(length);
    fields.put(addressOfField(firstDepth));
    fields.put(addressOf(group.mask, Tensor.Type.FLOAT32, (long) rows * rows));
    for (Ring.Run run : group.ring.visible(length, dropped)) {
      require(fields.position() < sequence + SEQUENCE_FIELDS, "so many runs");
      require(run.slot >= 0 && run.count >= 0 && run.count <= group.slots() - run.slot, "slots outside the cache");
      fields.put(run.position);
      fields.put(run.slot);
      fields.put(run.count);
    }

    fields.position(STEP_FIELDS + state * STATE_FIELDS);
    fields.put(group.layers);
    fields.put(group.heads);
    fields.put(group.size);
    fields.put(group.scales == null ? 0 : 1);
    fields.put(group.ring.hasWindow() ? group.ring.window : 0);
    fields.put(addressOf(group.newRows, Tensor.Type.FLOAT32, 2L * rows * group.layers * group.heads * group.size));
    fields.put(addressOfField(sequence));
  }

  /** The caller must keep {@code state} until the run has ended. */
  void describe(RecurrentState state) {
    fields.put(RECURRENCE, Native.address(state.describe(rows).memory));
  }

  private void putCache(KVGroup group) {
    int tensors = 2 * group.layers;
    long vectors = (long) group.heads * group.slots();
    if (group.scales == null) {
      putStack(group.values, Tensor.Type.FLOAT32, tensors, vectors * group.size);
      fields.put(0);
      fields.put(0);
    } else {
      putStack(group.values, Tensor.Type.INT8, tensors, vectors * group.size);
      putStack(group.scales, Tensor.Type.FLOAT32, tensors, vectors);
    }
    fields.put(group.slots());
  }

  /** LiteRT ignores what an operator returns, so the kernels leave a failure in the Step. */
  void requireSuccess() {
    long status = fields.get(0);
    if (status == OUT_OF_MEMORY) throw new OutOfMemoryError();
    if (status != SUCCESS) throw Graph.disagreement("attention, recurrent layers or experts");
  }
}
