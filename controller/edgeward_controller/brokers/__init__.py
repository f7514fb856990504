"""The embedded MQTT broker, and who may say what on it."""
