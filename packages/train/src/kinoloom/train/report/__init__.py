"""What a run has to show: `eval.json`, `samples/`, and pages that need no other file. It imports no torch."""
