"""The commands that only read and report: inspect, audit, explain, compare and anchors."""
