"""The command line. A command has a handler in `commands.py` and a config file in conf/."""

import sys
from collections.abc import Sequence

from detectors import __version__
from detectors.cli.help import format_help

VERSION_TEXT = f"detectors {__version__}"
COMMANDS = {
    "train": "Train a detector on your dataset, or on a demo dataset",
    "predict": "Detect objects in images, videos or a camera stream",
    "evaluate": "Compute mAP, precision and recall on a dataset",
    "export": "Export a model for ONNX Runtime, OpenVINO, ncnn or torch.export",
    "serve": "Serve a model over HTTP, with a page to try an image",
    "compare": "Compare the mAP, latency and size of several runs",
    "inspect": "Validate a dataset, and write an HTML report with sample images",
    "audit": "Rank likely annotation errors, using a trained model",
    "explain": "Visualize a model's label assignment on your images",
    "convert": "Convert a dataset to another annotation format",
    "anchors": "Cluster anchors from the boxes of a dataset",
    "pretrain": "Train a detector's backbone as an image classifier",
}


def main() -> None:
    """Run the command that `sys.argv` names, or print the list of commands."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in COMMANDS:
        run_command(command, arguments)
        return
    if command == "--version":
        print(VERSION_TEXT)
        return
    lines = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    usage = (
        f"Usage: detectors COMMAND [key=value ...]\n\n{lines}\n\n"
        "`detectors COMMAND --help` lists a command's config keys, and `--version` the release."
    )
    if command not in ("-h", "--help"):
        sys.exit(f"Error: unknown command {command!r}.\n\n{usage}")
    print(usage)


def run_command(command: str, arguments: Sequence[str] | None = None) -> None:
    """Run `command` with `arguments` (Hydra overrides and flags), by default `sys.argv[1:]`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(format_help(command, COMMANDS[command]))
        return
    if "--version" in arguments:  # Hydra would print its own
        print(VERSION_TEXT)
        return
    from detectors.cli.launch import launch_command  # imports Hydra, which --help does not need

    launch_command(command, arguments)
