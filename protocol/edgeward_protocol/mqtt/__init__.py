"""What devices and the controller say to each other over MQTT."""
