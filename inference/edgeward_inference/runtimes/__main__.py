"""Prints the runtimes that this interpreter can load, as one JSON list."""

from edgeward_inference.serving.pipes import take_output
from edgeward_protocol.wire import encode


def main() -> None:
    with take_output() as output:
        from edgeward_inference.runtimes.registry import available_runtimes

        output.write(encode(available_runtimes()) + b"\n")


if __name__ == "__main__":
    main()
