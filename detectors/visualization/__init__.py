"""Box drawing, plots, HTML reports and terminal output."""
