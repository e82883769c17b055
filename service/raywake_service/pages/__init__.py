"""What is shown of runs: by the service, and in the file that `raywake report` writes."""
