"""The `episodes` command. A subcommand is a module in `commands/` and a line in `COMMANDS`."""

from kinoloom.runtime.program import Program

COMMANDS = {
    "inspect": "Summarize a dataset.",
    "check": "Find what would stop or spoil a run.",
    "score": "Measure each episode's motion, cuts and brightness, to filter by.",
    "curate": "Propose an edit list that drops or trims flawed episodes.",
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
    resumable=("check", "score", "curate", "stats", "convert", "download", "pack"),
)

main = PROGRAM.main
