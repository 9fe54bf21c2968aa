"""Where a job's workers run: in this process, in a supervised child, in a local pool or on Ray."""
