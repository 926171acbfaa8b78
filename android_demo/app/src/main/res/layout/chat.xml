<?xml version="1.0" encoding="utf-8"?>
<LinearLayout xmlns:android="http://schemas.android.com/apk/res/android"
    android:layout_width="match_parent" android:layout_height="match_parent"
    android:orientation="vertical" android:fitsSystemWindows="true">
  <LinearLayout android:layout_width="match_parent" android:layout_height="wrap_content">
    <Button android:id="@+id/pick" android:text="@string/pick"
        android:layout_width="0dp" android:layout_weight="1" android:layout_height="wrap_content" />
    <Button android:id="@+id/clear" android:text="@string/clear"
        android:layout_width="0dp" android:layout_weight="1" android:layout_height="wrap_content" />
    <Switch android:id="@+id/gpu" android:text="@string/gpu" android:padding="8dp"
        android:visibility="gone" android:saveEnabled="false"
        android:layout_width="wrap_content" android:layout_height="wrap_content" />
  </LinearLayout>
  <TextView android:id="@+id/status" android:padding="8dp"
      android:layout_width="match_parent" android:layout_height="wrap_content" />
  <ProgressBar android:id="@+id/cache" style="?android:attr/progressBarStyleHorizontal"
      android:layout_width="match_parent" android:layout_height="wrap_content" />
  <TextView android:id="@+id/error" android:padding="8dp" android:textColor="#b00020" android:visibility="gone"
      android:layout_width="match_parent" android:layout_height="wrap_content" />
  <ListView android:id="@+id/messages" android:transcriptMode="normal" android:stackFromBottom="true"
      android:layout_width="match_parent" android:layout_height="0dp" android:layout_weight="1" />
  <LinearLayout android:layout_width="match_parent" android:layout_height="wrap_content">
    <EditText android:id="@+id/input" android:hint="@string/message" android:maxLines="5"
        android:inputType="textMultiLine|textCapSentences"
        android:layout_width="0dp" android:layout_weight="1" android:layout_height="wrap_content" />
    <Button android:id="@+id/send" android:text="@string/send"
        android:layout_width="wrap_content" android:layout_height="wrap_content" />
  </LinearLayout>
</LinearLayout>
