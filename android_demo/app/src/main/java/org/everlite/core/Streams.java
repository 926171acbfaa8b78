package org.everlite.core;

import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.math.BigInteger;
import java.security.DigestOutputStream;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;

/** What java.nio.file would give, if Android had it at the API level that we compile against. */
final class Streams {
  private Streams() {}

  /** Closes {@code source}. Stops once it is past {@code most} bytes, and returns the count. */
  static long copy(InputStream source, OutputStream target, long most) throws IOException {
    try (InputStream in = source) {
      byte[] block = new byte[1 << 16];
      long total = 0;
      for (int count; total <= most && (count = in.read(block)) >= 0; total += count) target.write(block, 0, count);
      return total;
    }
  }

  static byte[] read(InputStream source, String name, int megabytes) throws IOException {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    if (copy(source, bytes, megabytes << 20) > megabytes << 20) {
      throw new EverliteException(name + " is over the limit of " + megabytes + " MB.");
    }
    return bytes.toByteArray();
  }

  static String sha256(InputStream source) throws IOException {
    OutputStream nowhere =
        new OutputStream() {
          @Override
          public void write(int value) {}

          @Override
          public void write(byte[] values, int start, int count) {}
        };
    try {
      MessageDigest digest = MessageDigest.getInstance("SHA-256");
      copy(source, new DigestOutputStream(nowhere, digest), Long.MAX_VALUE);
      return String.format("%064x", new BigInteger(1, digest.digest()));
    } catch (NoSuchAlgorithmException error) {
      throw new AssertionError(error);
    }
  }

  static void delete(File path) {
    File[] children = path.listFiles();
    for (File child : children == null ? new File[0] : children) delete(child);
    path.delete();
  }
}
