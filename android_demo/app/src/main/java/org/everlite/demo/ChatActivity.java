package org.everlite.demo;

import android.app.Activity;
import android.content.Intent;
import android.graphics.Typeface;
import android.os.Bundle;
import android.view.View;
import android.view.ViewGroup;
import android.widget.ArrayAdapter;
import android.widget.Button;
import android.widget.CompoundButton;
import android.widget.EditText;
import android.widget.ListView;
import android.widget.ProgressBar;
import android.widget.Switch;
import android.widget.TextView;
import java.util.concurrent.atomic.AtomicBoolean;
import org.everlite.core.ChatWorker;

/** The one screen. It holds no state of its own, and draws the worker's. */
public final class ChatActivity extends Activity
    implements View.OnClickListener, CompoundButton.OnCheckedChangeListener {
  private static final int PICK_FOLDER = 1;
  private static final int REDRAW_MILLISECONDS = 50;

  private final AtomicBoolean redrawing = new AtomicBoolean();
  private DemoApplication app;
  private ArrayAdapter<String> messages;
  private EditText input;

  @Override
  protected void onCreate(Bundle saved) {
    super.onCreate(saved);
    app = (DemoApplication) getApplication();
    setContentView(R.layout.chat);
    input = (EditText) findViewById(R.id.input);
    messages =
        new ArrayAdapter<String>(this, R.layout.message) {
          @Override
          public View getView(int position, View old, ViewGroup parent) {
            TextView view = (TextView) super.getView(position, old, parent);
            view.setTypeface(position % 2 == 0 ? Typeface.DEFAULT_BOLD : Typeface.DEFAULT);
            return view;
          }
        };
    ((ListView) findViewById(R.id.messages)).setAdapter(messages);
    for (int id : new int[] {R.id.pick, R.id.clear, R.id.send}) findViewById(id).setOnClickListener(this);
  }

  @Override
  protected void onStart() {
    super.onStart();
    final Runnable redraw =
        new Runnable() {
          @Override
          public void run() {
            redrawing.set(false);
            draw(app.worker.state());
          }
        };
    app.worker.listen(
        new Runnable() {
          @Override
          public void run() {
            if (!redrawing.getAndSet(true)) input.postDelayed(redraw, REDRAW_MILLISECONDS);
          }
        });
    redraw.run();
  }

  @Override
  protected void onResume() {
    super.onResume(); // after any result from the picker, whose import then goes first
    if (app.worker.state().model == null) app.worker.load(null);
  }

  @Override
  protected void onStop() {
    app.worker.listen(null);
    super.onStop();
  }

  @Override
  public void onClick(View view) {
    if (view.getId() == R.id.pick) startActivityForResult(new Intent(Intent.ACTION_OPEN_DOCUMENT_TREE), PICK_FOLDER);
    else if (view.getId() == R.id.clear) app.worker.clear();
    else if (app.worker.state().busy) app.worker.stop();
    else send(input.getText().toString());
  }

  @Override
  public void onCheckedChanged(CompoundButton gpu, boolean isChecked) {
    app.worker.chooseGpu(isChecked);
  }

  private void send(String text) {
    if (app.worker.send(text) && text.length() <= ChatWorker.MOST_CHARACTERS) input.setText("");
  }

  @Override
  protected void onActivityResult(int request, int result, Intent data) {
    if (request == PICK_FOLDER && result == RESULT_OK && data != null) {
      app.worker.load(new PickedFolder(app.getContentResolver(), data.getData()));
    }
  }

  private void draw(ChatWorker.State state) {
    boolean loaded = state.model != null;
    String idle = state.busy ? getString(R.string.loading) : getString(R.string.no_model, app.folder);
    String figures =
        getString(R.string.figures, state.model, state.device, state.rate, state.held, state.context, state.evictions);
    ((TextView) findViewById(R.id.status)).setText(loaded ? figures : idle);
    ProgressBar cache = (ProgressBar) findViewById(R.id.cache);
    cache.setMax(state.context);
    cache.setProgress(state.held);
    TextView error = (TextView) findViewById(R.id.error);
    error.setText(state.error);
    error.setVisibility(state.error == null ? View.GONE : View.VISIBLE);
    Button send = (Button) findViewById(R.id.send);
    send.setText(state.busy ? R.string.stop : R.string.send);
    send.setEnabled(loaded);
    findViewById(R.id.pick).setEnabled(!state.busy);
    findViewById(R.id.clear).setEnabled(loaded && !state.busy);
    drawGpuSwitch(state);
    input.setKeepScreenOn(state.busy);
    messages.setNotifyOnChange(false);
    messages.clear();
    messages.addAll(state.messages);
    messages.notifyDataSetChanged();
  }

  private void drawGpuSwitch(ChatWorker.State state) {
    Switch gpu = (Switch) findViewById(R.id.gpu);
    gpu.setVisibility(state.gpuOffered ? View.VISIBLE : View.GONE);
    gpu.setEnabled(!state.busy);
    gpu.setOnCheckedChangeListener(null); // so that only the user's changes reach the worker
    gpu.setChecked(state.gpuChosen);
    gpu.setOnCheckedChangeListener(this);
  }
}
