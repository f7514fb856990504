"""The controller's side of MQTT: what it tells devices, and what it makes of their answers."""
