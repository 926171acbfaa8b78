package org.everlite.demo;

import android.app.Application;
import java.io.File;
import org.everlite.core.ChatWorker;
import org.everlite.core.Gpu;
import org.everlite.core.Machine;
import org.everlite.core.WeightCache;

/** Owns the chat, so that it and any answer in progress survive a rotation. */
public final class DemoApplication extends Application {
  private static final int CONTEXT = 2048;
  private static final boolean SHARES_WEIGHTS = true; // LiteRT-LM's library holds its accelerator, so it can

  File folder;
  ChatWorker worker;

  @Override
  public void onCreate() {
    super.onCreate();
    File shared = getExternalFilesDir(null); // adb can write there
    folder = new File(shared != null ? shared : getFilesDir(), "model");
    folder.mkdirs();
    File apk = new File(getApplicationInfo().sourceDir);
    WeightCache weights = new WeightCache(new File(getCacheDir(), "packed"), apk.getPath() + apk.lastModified());
    Gpu gpu = new Gpu(new File(getFilesDir(), "gpu"), SHARES_WEIGHTS);
    worker = new ChatWorker(folder, weights, gpu, CONTEXT, Machine.defaultThreads());
  }
}
