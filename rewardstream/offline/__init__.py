"""Work on what a run has left: `eval` and `rescore`, here or as jobs on RQ."""
