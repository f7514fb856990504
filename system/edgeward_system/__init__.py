"""The one durable write, TLS context, HTTPS connection, MQTT link, deadline and redaction."""
