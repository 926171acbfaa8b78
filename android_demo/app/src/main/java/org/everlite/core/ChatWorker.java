package org.everlite.core;

import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Runs a chat on a thread of its own, and holds all that a screen shows. It outlives any screen. */
public final class ChatWorker {
  /** A copy, which any thread may keep. */
  public static final class State implements Cloneable {
    public List<String> messages = new ArrayList<>(); // the user's and the model's, in turn
    public String model, error; // either may be null
    public String device; // that the model runs on
    public boolean busy;
    public boolean gpuOffered;
    public boolean gpuChosen; // a fallback clears it
    public double rate;
    public int held, context, evictions;

    @Override
    protected State clone() {
      try {
        State copy = (State) super.clone();
        copy.messages = new ArrayList<>(messages);
        return copy;
      } catch (CloneNotSupportedException error) {
        throw new AssertionError(error);
      }
    }
  }

  private interface Task {
    void run() throws IOException;
  }

  public static final int MOST_CHARACTERS = 20_000;
  private static final int MOST_TOKENS = 1024;

  private final ExecutorService thread = Executors.newSingleThreadExecutor();
  private final File folder;
  private final WeightCache weights;
  private final Gpu gpu;
  private final int context, threads;
  private final State state = new State(); // guarded by this
  private volatile Runnable listener;
  private volatile boolean stopped;
  private Chat chat; // the worker thread's own

  public ChatWorker(File folder, WeightCache weights, Gpu gpu, int context, int threads) {
    this.folder = folder;
    this.weights = weights;
    this.gpu = gpu;
    this.context = context;
    this.threads = threads;
  }

  /** It is called on any thread, whenever the state has changed. Null is none. */
  public void listen(Runnable listener) {
    this.listener = listener;
  }

  public synchronized State state() {
    return state.clone();
  }

  public void stop() {
    stopped = true;
  }

  /** Loads the bundle in the folder, if there is one, after copying {@code source} there if that is not null. */
  public boolean load(final Bundle.Source source) {
    return start(
        new Task() {
          @Override
          public void run() throws IOException {
            offerGpu();
            if (source != null) Bundle.install(source, folder);
            if (!new File(folder, Manifest.NAME).exists()) return;
            Bundle bundle = new Bundle(folder);
            unload();
            chat = new Chat(bundle, weights, gpu, context, threads);
          }
        });
  }

  private void offerGpu() throws IOException {
    boolean offered = Gpu.isOffered();
    if (!offered) gpu.choose(false);
    synchronized (this) {
      state.gpuOffered = offered;
    }
  }

  /** Moves the chat to the GPU or the CPU. Later models and later starts of the app keep that choice. */
  public boolean chooseGpu(final boolean wanted) {
    return start(
        new Task() {
          @Override
          public void run() throws IOException {
            gpu.choose(wanted);
            publish(true, null);
            if (chat != null) chat.useChosenDevice();
          }
        });
  }

  public boolean clear() {
    return start(
        new Task() {
          @Override
          public void run() throws IOException {
            if (chat != null) chat.clear();
            forget();
          }
        });
  }

  public boolean send(final String message) {
    return start(
        new Task() {
          @Override
          public void run() throws IOException {
            if (chat == null) throw new EverliteException("There is no model. Import a bundle first.");
            if (message.trim().isEmpty() || message.length() > MOST_CHARACTERS) {
              throw new EverliteException("A message must have from 1 to " + MOST_CHARACTERS + " characters.");
            }
            answer(message);
          }
        });
  }

  private void answer(String message) throws IOException {
    synchronized (this) {
      state.messages.add(message);
      state.messages.add("");
    }
    chat.answer(
        message,
        MOST_TOKENS,
        new Chat.Reader() {
          @Override
          public boolean accept(String text) {
            synchronized (ChatWorker.this) {
              int last = state.messages.size() - 1;
              state.messages.set(last, state.messages.get(last) + text);
            }
            publish(true, null);
            return !stopped;
          }
        });
  }

  private synchronized void forget() {
    state.messages.clear();
  }

  private void unload() {
    if (chat != null) chat.close();
    chat = null;
    forget();
  }

  /** Returns false, and does nothing, while another task runs. */
  private synchronized boolean start(final Task task) {
    if (state.busy) return false;
    state.busy = true;
    stopped = false;
    thread.execute(
        new Runnable() {
          @Override
          public void run() {
            String message = null;
            try {
              publish(true, null);
              task.run();
              if (chat != null) message = chat.takeFallback();
            } catch (EverliteException error) {
              message = error.getMessage();
            } catch (IOException | SecurityException error) {
              message = "The bundle cannot be read or copied: " + error.getMessage();
            } catch (OutOfMemoryError error) {
              unload();
              message = "There is not enough memory for this model. Try a smaller one.";
            } finally {
              if (chat != null && chat.engine == null) unload();
              publish(false, message);
            }
          }
        });
    return true;
  }

  private void publish(boolean busy, String error) {
    synchronized (this) {
      state.busy = busy;
      state.error = error;
      state.gpuChosen = gpu.isChosen();
      state.model = chat == null ? null : chat.manifest.source;
      if (chat != null) {
        state.device = chat.device();
        state.rate = chat.rate;
        state.held = chat.executor.held();
        state.context = chat.executor.rule.context;
        state.evictions = chat.executor.evictions();
      }
    }
    Runnable current = listener;
    if (current != null) current.run();
  }
}
