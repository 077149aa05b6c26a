"""The command as a process. Signals are noted from here on, while the rest is being imported."""

from .base import signals


def start() -> None:
    signals.install(signals.Stop())
    from .cli import main

    main(prog_name="lnfuse")


if __name__ == "__main__":
    start()
