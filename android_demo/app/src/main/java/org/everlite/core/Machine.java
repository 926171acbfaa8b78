package org.everlite.core;

import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Set;
import java.util.TreeSet;

/** What Linux says about the processor. */
public final class Machine {
  private static final int MOST_THREADS = 8;

  private Machine() {}

  private static String read(String path) {
    try {
      return new String(Streams.read(new FileInputStream(new File(path)), path, 4), StandardCharsets.UTF_8).trim();
    } catch (IOException error) {
      return "";
    }
  }

  /** Little cores are left out, since every operator waits for its slowest thread. */
  public static int defaultThreads() {
    int[] capacities = new int[Runtime.getRuntime().availableProcessors()];
    int most = 0, big = 0;
    for (int core = 0; core < capacities.length; core++) {
      String capacity = read("/sys/devices/system/cpu/cpu" + core + "/cpu_capacity");
      capacities[core] = capacity.matches("\\d{1,6}") ? Integer.parseInt(capacity) : 0;
      most = Math.max(most, capacities[core]);
    }
    for (int capacity : capacities) if (2 * capacity >= most) big++;
    return Math.min(big, MOST_THREADS);
  }

  /** Differs between any two processors for which XNNPACK may pick different kernels. */
  static String processor() {
    Set<String> facts = new TreeSet<>();
    for (String line : read("/proc/cpuinfo").split("\n")) {
      if (line.matches("(model name|flags|CPU implementer|CPU part|Features)\\s*:.*")) facts.add(line);
    }
    return System.getProperty("os.arch") + facts;
  }
}
