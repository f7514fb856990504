"""The device's side of MQTT and HTTPS."""
