"""The same as `detectors train`; `python train.py --help` lists the config keys."""

from detectors.cli import run_command

if __name__ == "__main__":
    run_command("train")
