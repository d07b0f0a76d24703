"""Lightning callbacks: those of every task, and those that write the run directory."""
