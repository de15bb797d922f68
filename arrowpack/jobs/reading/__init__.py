"""Reading the source files of a job as one sequence of rows."""
