"""The same as `detectors predict`; `python predict.py --help` lists the config keys."""

from detectors.cli import run_command

if __name__ == "__main__":
    run_command("predict")
