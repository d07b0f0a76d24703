"""Translation of command-line arguments into config values."""

import pytest

from detectors.cli import COMMANDS, run_command
from detectors.cli.arguments import to_hydra_arguments
from detectors.cli.help import HELP_ROWS_BY_COMMAND
from detectors.config.compose import compose_config, to_container
from detectors.engine import build


def compose_arguments(command, *arguments):
    return compose_config(command, to_hydra_arguments(command, arguments))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("classes=[café]", ["café"]),
        ("classes=[猫, traffic light,dog]", ["猫", "traffic light", "dog"]),
        ("classes=猫", "猫"),
        ("classes=['a,b',c (big),it's]", ["a,b", "c (big)", "it's"]),
        ("classes=[0,2]", [0, 2]),
        ("classes=null", None),
        ("source=[draft] 2024_01_15/a=b.jpg", "[draft] 2024_01_15/a=b.jpg"),
        ("source=rtsp://me:p@ss,1@camera/1", "rtsp://me:p@ss,1@camera/1"),
    ],
)
def test_names_and_paths_are_preserved(override, expected):
    assert (
        to_container(compose_arguments("predict", override)[override.partition("=")[0]]) == expected
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("root=[2024_01_15,~/数据 (a=1)]", ["2024_01_15", "~/数据 (a=1)"]),
        ("keep=[007,no,猫]", ["007", "no", "猫"]),
        ("rename={kitty:cat}", {"kitty": "cat"}),
        ("rename={traffic light: 灯, 'a:b':1}", {"traffic light": "灯", "a:b": "1"}),
    ],
)
def test_dataset_lists_and_mappings_stay_strings(override, expected, monkeypatch):
    monkeypatch.setattr(build, "read_dataset", lambda **options: options)
    options = build.build_dataset(
        compose_arguments("inspect", "dataset.root=a", f"dataset.{override}")
    )
    assert options[override.partition("=")[0]] == expected


def test_sweep_splits_only_at_top_level_commas():
    arguments = to_hydra_arguments("train", ["dataset.root=[a,b],c", "-m", "epochs=1,2"])
    assert arguments == ["-m", "dataset.root=['a','b'],'c'", "trainer.max_epochs=1,2"]


def test_password_is_hidden_from_hydra():
    assert "hunter2" not in str(
        to_hydra_arguments("predict", ["source=rtsp://me:hunter2@camera/1"])
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_one_screen_and_its_examples_compose(command, capsys):
    run_command(command, ["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 28 and max(map(len, lines)) <= 100 and "--cfg job" in lines[-2]
    config = compose_arguments(command, *HELP_ROWS_BY_COMMAND[command])
    assert config.port == 8080 if command == "serve" else config.output == "runs/mine"


def test_cfg_flag_prints_resolved_values(capsys):
    run_command("train", ["model=ssd", "epochs=7", "--cfg", "job"])
    stdout = capsys.readouterr().out
    assert "negatives_when_empty: 32" in stdout and "max_epochs: 7" in stdout


@pytest.mark.parametrize("command", sorted({*COMMANDS} - {"train", "pretrain"}))
def test_command_rejects_unknown_key(command):
    with pytest.raises(SystemExit, match=r"^Error: unknown config key 'colour'"):
        run_command(command, ["+colour=1"])
