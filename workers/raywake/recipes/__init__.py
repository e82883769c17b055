"""Ready tasks. They use only the public Task API, as a task of your own would."""
