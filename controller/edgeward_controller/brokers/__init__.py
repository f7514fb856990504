"""The MQTT brokers, and who may say what on them."""
