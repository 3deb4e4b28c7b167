"""Writing data sets: a writer for each format, and the jobs that use them."""
