package org.everlite.core;

import java.io.File;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;

/** A folder whose files have been checked against its manifest, so that native code may read them. */
public final class Bundle {
  /** A folder that is not on the file system, such as one from the system's picker. */
  public interface Source {
    InputStream open(String name) throws IOException;
  }

  private static final int MANIFEST_MEGABYTES = 1;

  final File folder;
  final Manifest manifest;

  Bundle(File folder) throws IOException {
    this.folder = folder;
    manifest = parse(manifestOf(new FileInputStream(new File(folder, Manifest.NAME))));
    for (String name : manifest.files.keySet()) {
      File file = new File(folder, name);
      String fault = null;
      if (!file.isFile()) fault = "is missing";
      else if (file.length() != manifest.size(name)) fault = "has the wrong size";
      else if (!Streams.sha256(new FileInputStream(file)).equals(manifest.sha256(name))) fault = "has been altered";
      if (fault != null) throw new EverliteException("The bundle is damaged: " + name + " " + fault + ". Copy it again.");
    }
  }

  private static byte[] manifestOf(InputStream source) throws IOException {
    return Streams.read(source, Manifest.NAME, MANIFEST_MEGABYTES);
  }

  private static Manifest parse(byte[] text) {
    return new Manifest(new String(text, StandardCharsets.UTF_8));
  }

  /** Copies a bundle to {@code folder}. What was there stays unless the copy is whole, and can chat. */
  static void install(Source source, File folder) throws IOException {
    File fresh = new File(folder + ".new"), old = new File(folder + ".old");
    byte[] text = manifestOf(source.open(Manifest.NAME));
    Manifest manifest = parse(text);
    new TurnFormat(manifest.turns);
    Streams.delete(fresh);
    Streams.delete(old);
    try {
      fresh.mkdirs();
      try (FileOutputStream out = new FileOutputStream(new File(fresh, Manifest.NAME))) {
        out.write(text);
      }
      for (String name : manifest.files.keySet()) {
        try (FileOutputStream out = new FileOutputStream(new File(fresh, name))) {
          Streams.copy(source.open(name), out, manifest.size(name));
          out.getFD().sync();
        }
      }
      new Bundle(fresh);
      folder.renameTo(old);
      if (!fresh.renameTo(folder)) {
        old.renameTo(folder);
        throw new IOException("cannot replace " + folder);
      }
      Streams.delete(old);
    } finally {
      Streams.delete(fresh);
    }
  }
}
