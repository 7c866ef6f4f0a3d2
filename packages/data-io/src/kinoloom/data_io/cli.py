"""The `episodes` command. A subcommand is a module in `commands/` and a line in `COMMANDS`."""

from kinoloom.runtime.program import Program

COMMANDS = {
    "inspect": "Summarize a dataset.",
    "check": "Find what would stop or spoil a run.",
    "view": "Browse the episodes in a web page.",
    "stats": "Compute exact normalization statistics.",
    "convert": "Write a dataset of any format as LeRobot v3.0.",
    "download": "Fetch a dataset by its name, its Hub repository or its URL.",
    "pack": "Turn raw RLBench demonstrations into keyframe packages.",
    "generate": "Write simulated tabletop episodes as a LeRobot v3.0 dataset.",
}

PROGRAM = Program(
    "episodes",
    "kinoloom-data-io",
    "Work with datasets of robot episodes.",
    f"{__package__}.commands",
    COMMANDS,
    resumable=("check", "stats", "convert", "download", "pack"),
)

main = PROGRAM.main
