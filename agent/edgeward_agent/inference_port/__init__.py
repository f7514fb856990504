"""The Open Inference Protocol (KServe v2) over HTTP. Nothing here is imported unless the port is opened."""
