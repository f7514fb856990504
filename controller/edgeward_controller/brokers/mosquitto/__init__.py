"""An installed Mosquitto, configured and run by the controller."""
