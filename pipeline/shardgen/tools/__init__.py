"""The commands that read a job without running it: plan, status, report and export."""
