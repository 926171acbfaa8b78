<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android"
    package="org.everlite.demo" android:versionCode="1" android:versionName="0.1.0">
  <uses-sdk android:minSdkVersion="26" android:targetSdkVersion="35" />
  <!-- The cache's direct buffers count against the Java heap. -->
  <application android:name=".DemoApplication" android:label="@string/name" android:largeHeap="true"
      android:allowBackup="false" android:extractNativeLibs="true"
      android:theme="@android:style/Theme.Material.Light.NoActionBar">
    <!-- From Android 12, an app can open only those of the vendor's libraries that it names. LiteRT tries these. -->
    <uses-native-library android:name="libOpenCL.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-car.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />
    <uses-native-library android:name="libvndksupport.so" android:required="false" />
    <activity android:name=".ChatActivity" android:exported="true" android:windowSoftInputMode="adjustResize">
      <intent-filter>
        <action android:name="android.intent.action.MAIN" />
        <category android:name="android.intent.category.LAUNCHER" />
      </intent-filter>
    </activity>
  </application>
</manifest>
