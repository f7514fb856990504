"""An outside cluster of RabbitMQ 4, which asks the controller what each certificate may do."""
