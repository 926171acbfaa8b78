package org.everlite.core;

import java.nio.ByteBuffer;
import java.nio.LongBuffer;

/** One sequence's recurrent state in the structures of kernels.h, checked as {@link StepTable} checks a KV cache. */
final class RecurrentTable {
  static final int RECURRENCE_FIELDS = 13;
  private static final int LOG_PART = RECURRENCE_FIELDS; // index of a field, as are the next three
  private static final int LOG_LENGTH = LOG_PART + 6;
  private static final int ROWS = LOG_PART + 8;
  private static final int PARENTS = LOG_PART + 10;

  final ByteBuffer memory; // the Recurrence, its one LogPart, and the parents
  private final LongBuffer fields;

  /** The caller must keep the tensors for as long as it uses the table. */
  RecurrentTable(Recurrence shape, Tensor matrices, RecurrentLog[] logs) {
    memory = Native.allocate(8L * (PARENTS + CpuBackend.CHUNK));
    fields = memory.asLongBuffer();
    fields.put(shape.convolutionLayers);
    fields.put(shape.width);
    fields.put(shape.taps);
    fields.put(shape.scanLayers);
    fields.put(shape.heads);
    fields.put(shape.keyHeads);
    fields.put(shape.keySize);
    fields.put(shape.valueSize);
    for (RecurrentLog log : logs) putAddress(log.newRows, CpuBackend.CHUNK * log.rowElements());
    fields.put(Native.address(memory) + 8L * LOG_PART);

    putAddress(matrices, shape.scanLayers * shape.matrixElements());
    for (RecurrentLog log : logs) putAddress(log.rows, (log.lead + RecurrentLog.CAPACITY) * log.rowElements());
    fields.put(RecurrentLog.CAPACITY);
    fields.put(0); // the log's length
    fields.put(0); // its first row
    fields.put(0); // its rows
    fields.put(Native.address(memory) + 8L * PARENTS);
    StepTable.require(fields.position() == PARENTS, "these logs");
    for (int row = 0; row < CpuBackend.CHUNK; row++) fields.put(row - 1);
  }

  /** Null for layers that the model lacks. */
  private void putAddress(Tensor tensor, long elements) {
    if (elements == 0) fields.put(0);
    else fields.put(StepTable.addressOf(tensor, Tensor.Type.FLOAT32, elements));
  }

  private void setLength(int length) {
    StepTable.require(length >= 0 && length <= RecurrentLog.CAPACITY, "rows outside the log");
    fields.put(LOG_LENGTH, length);
  }

  /** For a step of {@code rows}, after the first {@code length} of the logs. */
  void describe(int length, int rows) {
    StepTable.require(rows >= 1 && rows <= CpuBackend.CHUNK, "so many rows");
    setLength(length);
    fields.put(ROWS, rows);
  }

  /** Applies the first {@code length} rows of the logs to the matrices. */
  void fold(int length) {
    setLength(length);
    if (!Native.fold(memory)) throw new OutOfMemoryError();
  }
}
