<?xml version="1.0" encoding="utf-8"?>
<resources>
  <string name="name">everlite</string>
  <string name="pick">Import a bundle</string>
  <string name="clear">New chat</string>
  <string name="gpu">GPU</string>
  <string name="send">Send</string>
  <string name="stop">Stop</string>
  <string name="message">Message</string>
  <string name="loading">Loading…</string>
  <string name="no_model">There is no model. Import the folder of a bundle, or push its files to %1$s.</string>
  <string name="figures">%1$s · %2$s\n%3$.1f tokens/s · cache %4$d of %5$d · %6$d evictions</string>
</resources>
