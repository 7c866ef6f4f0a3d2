"""Stands in for sbatch, srun, sacct and scancel: `python fake.py FOLDER COMMAND ARGUMENT...`.

sbatch runs submitit's script once for each task of the array. FOLDER has each task's state and process group.
A task whose number is a file in FOLDER/doomed does not run, and takes the state that is written there.
"""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

KNOWN = "account array cpus-per-task job-name mem nodes open-mode output partition signal time wckey"

folder, command, words = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]


def record(task, state):
    (folder / f"{task}.new").write_text(state)
    (folder / f"{task}.new").replace(folder / f"{task}.state")


def options_of(script):
    lines = [line for line in Path(script).read_text().splitlines() if line.startswith("#SBATCH")]
    return dict(shlex.split(line)[1][2:].split("=", 1) for line in lines)


def sbatch(script):
    options = options_of(script)
    for key in options.keys() - KNOWN.split():
        sys.exit(f"sbatch: unrecognized option '--{key}'")
    job = str(100 + len(list(folder.glob("*.sh"))))
    (copy := folder / f"{job}.sh").write_text(Path(script).read_text())
    last = options.get("array", "-").partition("-")[2].partition("%")[0]
    for task in [f"{job}_{number}" for number in range(int(last) + 1)] if last else [job]:
        record(task, "PENDING")
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        runner = [sys.executable, "-IS", __file__, folder, "task", copy, task]
        (folder / f"{task}.group").write_text(
            str(subprocess.Popen(runner, start_new_session=True, **quiet).pid)
        )
    print(f"Submitted batch job {job}")


def task(script, name):
    job, _, number = name.partition("_")
    log = options_of(script)["output"].replace("%A", job).replace("%a", number).replace("%j", job)
    variables = {"SLURM_JOB_ID": job} | (
        {"SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": number} if number else {}
    )
    with Path(log).open("a") as file:
        if (doom := folder / "doomed" / (number or "0")).exists():
            return record(name, doom.read_text())
        record(name, "RUNNING")
        done = subprocess.run(["bash", script], env=os.environ | variables, stdout=file, stderr=file, cwd="/")
    record(name, "FAILED" if done.returncode else "COMPLETED")


def srun(*words):
    start = words.index("-u") - 1
    os.execv(words[start], words[start:])


def sacct(*words):
    print("JobID|State|NodeList")
    for path in folder.glob(f"{words[-1]}*.state"):
        print(f"{path.stem}|{path.read_text()}|node")


def scancel(job):
    for path in folder.glob(f"{job}*.state"):
        if path.read_text() in ("PENDING", "RUNNING"):
            if (group := path.with_suffix(".group")).exists():
                with suppress(ProcessLookupError):
                    os.killpg(int(group.read_text()), signal.SIGTERM)
            record(path.stem, "CANCELLED by 1000")


globals()[command](*words)
