"""The one port: a TLS connection that asks for MQTT goes to the broker unopened, and all others to the API."""
