import argparse

HELP = "Train, export and serve a small model, and show that its answers keep their bits."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes none."""


def run(args: argparse.Namespace) -> int:
    from batchproof_training.demo import run_demo

    return 0 if run_demo() else 1
